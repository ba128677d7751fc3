"""Computes the statistics of tensors where they are: in host memory or on a device."""
