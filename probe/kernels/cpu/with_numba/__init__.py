"""The CPU kernels, compiled with Numba. Their entry points are in `kernels.py`."""
