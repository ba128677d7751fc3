"""Reports from small classic training loops."""
