"""The host's kernels, compiled with Numba. `kernels.py` is the way in."""
