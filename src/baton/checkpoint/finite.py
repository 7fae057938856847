"""Refuses weights that are not finite, or that would not be once a backend has converted them."""

from typing import Any

import numpy as np
from ml_dtypes import float8_e8m0fnu
from numpy.typing import NDArray

from baton.errors import SetupError

CHUNK_BYTES = 2**20  # small enough to stay in the processor's cache between passes


def largest_magnitude(values: NDArray[Any]) -> float:
    """The largest absolute value, or NaN if any value is NaN.

    A float's bits sort as its magnitude does, and integer reductions are many times faster than 16-bit float ones.
    The signed maximum finds the largest positive value, and the unsigned one the largest negative value.
    """
    size = values.itemsize
    if values.dtype == float8_e8m0fnu:  # which has no sign
        return float(values.view(np.uint8).max().view(values.dtype))
    peaks = int(values.view(f"<i{size}").max()), int(values.view(f"<u{size}").max())
    bits = max(peak & (2 ** (8 * size - 1) - 1) for peak in peaks)
    return float(np.array(bits, f"<u{size}").view(values.dtype))


def check_magnitude(name: str, magnitude: float, limit: float) -> None:
    if not np.isfinite(magnitude):
        raise SetupError(f"The tensor {name} has values that are not finite (NaN or infinity). Use undamaged weights.")
    if magnitude > limit:
        raise SetupError(
            f"The tensor {name} has values up to {magnitude:.6g}, and the precision in use holds at most {limit:.6g}. "
            "Serve it without --dtype float16 or --quantization, or use undamaged weights."
        )
