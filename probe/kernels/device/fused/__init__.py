"""The Triton back end, for CUDA, ROCm and Ascend. Its kernels take addresses, so they serve both frameworks."""
