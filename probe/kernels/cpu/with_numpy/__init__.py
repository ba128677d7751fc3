"""The host's kernels in NumPy, for runs on a device and for the steps that are made while Numba compiles.

Counts, extremes, checksums and samples are those of the compiled kernels, and sums agree to rounding.
"""
