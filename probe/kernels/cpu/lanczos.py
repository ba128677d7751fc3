"""The top eigenvalue of WᵀW, which is the square of the top singular value of W, by Lanczos iteration."""

import math
from collections.abc import Callable

import numpy as np

from trainprobe.core.arrays import Floats

_TOLERANCE = 1e-3  # of the residual; the error is at most half of it, and mostly near its square
_MOST_ITERATIONS = 96


def top_eigenvalue(product: Callable[[Floats], Floats], size: int) -> float:
    """`product` multiplies by a symmetric matrix with no negative eigenvalue. No global generator is used."""
    most = min(size, _MOST_ITERATIONS)
    basis, small = np.empty((most, size)), np.zeros((most + 1, most + 1))
    vector = np.random.default_rng(size).standard_normal(size)
    length, top = math.sqrt(vector @ vector), 0.0
    for k in range(most):
        basis[k] = vector / length
        vector = product(basis[k])
        shares = np.einsum("ij,j->i", basis[: k + 1], vector)  # einsum wakes no BLAS threads
        vector -= np.einsum("ij,i->j", basis[: k + 1], shares)
        length = math.sqrt(np.einsum("i,i", vector, vector))
        small[k, k], small[k + 1, k] = shares[k], length
        spent = k + 1 == most or length <= 1e-7 * small.max()
        if spent or (k >= 11 and k % 4 == 3):
            values, vectors = np.linalg.eigh(small[: k + 1, : k + 1])
            top = float(values[-1])
            if spent or length * abs(vectors[-1, -1]) <= _TOLERANCE * top:
                break
    return top
