"""Measures tensors in host memory: with Numba's kernels once they are compiled, and with NumPy's otherwise."""
