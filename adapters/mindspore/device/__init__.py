"""Code that locates a tensor's elements and reads them on their device."""
