"""The solver for the small logistic regressions of fine-tuning and threshold selection."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

type LossFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]

_THREAD_POOLS = ThreadpoolController()


def minimize_loss(
    compute_loss_and_gradient: LossFunction, size: int, tolerance: float | None = None
) -> np.ndarray:
    """Return the vector of length `size` with the lowest loss, found by L-BFGS from zero.

    The solver stops when a step reduces the loss by less than the fraction `tolerance`.
    """
    # The idle BLAS threads of NumPy and SciPy spin. Alternating calls then take four times as long.
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        return minimize(
            compute_loss_and_gradient, np.zeros(size), jac=True, method="L-BFGS-B", tol=tolerance
        ).x
