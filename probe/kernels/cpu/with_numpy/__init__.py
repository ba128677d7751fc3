"""The CPU kernels written in NumPy, for runs on a device and for the steps that run while Numba compiles.

Counts, extremes, checksums and samples equal those of the Numba kernels, and sums agree up to rounding.
"""
