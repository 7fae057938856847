"""Powers and logarithms with the same bits on every machine, for the constants and tables of a model.

Those of `math`, NumPy and `**` vary with the C library and the processor. `decimal` computes in integers.
"""

from decimal import Context, Decimal
from functools import lru_cache

_CONTEXT = Context(prec=30, traps=[])


@lru_cache(1024)  # every layer asks for the same ones
def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(Decimal(base), Decimal(exponent)))


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))
