"""Turning tensors into numbers, on the host or on the device where they are."""
