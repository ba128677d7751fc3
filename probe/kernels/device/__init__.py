"""Measures tensors on GPUs and NPUs, without waiting for the device."""
