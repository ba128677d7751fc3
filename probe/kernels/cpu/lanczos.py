"""Finds the top eigenvalue of WᵀW, which is the square of the top singular value of W, by Lanczos iteration."""

import math
from collections.abc import Callable

import numpy as np

from trainprobe.core.arrays import Floats

_TOLERANCE = 1e-3  # on the relative residual; the error is at most half of the residual, and usually near its square
_MAX_ITERATIONS = 96


def top_eigenvalue(product: Callable[[Floats], Floats], size: int) -> float:
    """Estimate the largest eigenvalue of a positive semi-definite matrix by Lanczos iteration.

    `product` multiplies a vector of length `size` by the matrix. No global random generator is used.
    """
    max_iterations = min(size, _MAX_ITERATIONS)
    basis, tridiagonal = np.empty((max_iterations, size)), np.zeros((max_iterations + 1, max_iterations + 1))
    vector = np.random.default_rng(size).standard_normal(size)
    length, top = math.sqrt(vector @ vector), 0.0
    for k in range(max_iterations):
        basis[k] = vector / length
        vector = product(basis[k])
        projections = np.einsum("ij,j->i", basis[: k + 1], vector)  # einsum wakes no BLAS threads
        vector -= np.einsum("ij,i->j", basis[: k + 1], projections)
        length = math.sqrt(np.einsum("i,i", vector, vector))
        tridiagonal[k, k], tridiagonal[k + 1, k] = projections[k], length
        is_exhausted = k + 1 == max_iterations or length <= 1e-7 * tridiagonal.max()
        if is_exhausted or (k >= 11 and k % 4 == 3):
            values, vectors = np.linalg.eigh(tridiagonal[: k + 1, : k + 1])
            top = float(values[-1])
            if is_exhausted or length * abs(vectors[-1, -1]) <= _TOLERANCE * top:
                break
    return top
