"""Lazy tensors for kernel fusion: RoPE into the KV write, and the residual add into RMSNorm.

Models call `rotary` and then `attention`, or add to the residual stream and then call `rms_norm`. The first op
returns its inputs in one of these, and the second takes them out. Any other use computes the result there and then.
"""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """Stands in for `compute(*inputs)` in every PyTorch function, and has no values of its own."""

    inputs: tuple[Tensor, ...]  # empty once there is a result
    _compute: Callable[..., Tensor]
    _result: Tensor

    @classmethod
    def of(cls, compute: Callable[..., Tensor], *inputs: Tensor) -> Self:
        deferred = inputs[0].as_subclass(cls)
        deferred.inputs, deferred._compute = inputs, compute
        return deferred

    def settle(self, result: Tensor) -> None:
        self.inputs, self._result = (), result

    def result(self) -> Tensor:
        if self.inputs:
            self.settle(self._compute(*self.inputs))
        return self._result

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.result, (args, kwargs or {}))
        return func(*args, **kwargs)


class Sum(Deferred):
    """A pending residual add. Its inputs are the two terms."""


class Rotated(Deferred):
    """A pending RoPE. Its inputs are the heads and the angles."""


def plain(x: Tensor) -> Tensor:
    """x as kernels need it: evaluated, with contiguous columns."""
    x = x.result() if isinstance(x, Deferred) else x
    return x if x.stride(-1) == 1 else x.contiguous()
