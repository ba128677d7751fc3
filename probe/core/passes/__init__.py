"""Follows forward and backward passes, on any framework that supplies an `Autograd`."""
