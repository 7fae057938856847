"""LoRA adapters on the device, and the rows of a step that each applies to."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.torch.device import Device
from baton.core.step import StepPlan
from baton.ops.adapter import AdapterWeights, LoraFactors
from baton.ops.protocol import Model, Projection
from baton.ops.trace import calls_of

_Product = tuple[Projection, ...]  # the projections that one op fuses into a GEMM


class _FusedFactors(NamedTuple):
    down: Tensor  # the projections' lora_A factors, stacked
    up: Tensor  # their lora_B factors, block-diagonal


class DeviceLoras:
    def __init__(self, model: Model, device: Device, dtype: torch.dtype) -> None:
        self._model = model
        self._device = device
        self._dtype = dtype
        self._loaded: dict[int, dict[_Product, _FusedFactors]] = {}

    def add(self, number: int, adapter: AdapterWeights) -> None:
        products = {}
        for product in (call.projections for call in calls_of(self._model)):
            factors = [adapter.factors(projection.weight) for projection in product]
            if any(factors):
                products[product] = self._join(product, factors)
        self._loaded[number] = products

    def remove(self, number: int) -> None:
        del self._loaded[number]

    def for_step(self, plan: StepPlan) -> "StepAdapters":
        if not any(segment.adapter for segment in plan.segments):
            return StepAdapters([], [])
        numbers = [segment.adapter for segment in plan.segments for _ in segment.tokens]
        return StepAdapters(
            self._group(numbers), self._group([numbers[sample_row.row] for sample_row in plan.sample_rows])
        )

    def _group(self, numbers: list[int]) -> list["_Group"]:
        rows = defaultdict(list)
        for row, number in enumerate(numbers):
            rows[number].append(row)
        return [_Group(self._loaded[each], self._device.upload(np.array(rows[each]))) for each in rows if each]

    def _join(self, product: _Product, factors: list[LoraFactors | None]) -> _FusedFactors:
        downs, ups = [], []
        for projection, own in zip(product, factors, strict=True):
            downs += [torch.tensor(own.down.copy())] if own else []
            ups.append(torch.tensor(own.up.copy()) if own else torch.empty(projection.outputs, 0))
        up: Tensor = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
        joined = _FusedFactors(
            torch.cat(downs).to(self._device.torch, self._dtype), up.to(self._device.torch, self._dtype)
        )
        if not all(factor.isfinite().all() for factor in joined):
            names = " or ".join(each.weight.name for each, own in zip(product, factors, strict=True) if own)
            raise ValueError(f"the adapter's factors for {names} must be finite in {self._dtype}")
        return joined


class _Group(NamedTuple):
    products: dict[_Product, _FusedFactors]
    rows: Tensor


class StepAdapters:
    def __init__(self, of_tokens: list[_Group], of_sample_rows: list[_Group]) -> None:
        self._groups = of_tokens
        self._of_sample_rows = of_sample_rows

    def switch_to_sample_rows(self) -> None:
        self._groups = self._of_sample_rows

    def apply(self, x: Tensor, product: _Product, output: Tensor) -> Tensor:
        for products, rows in self._groups:
            if joined := products.get(product):
                narrow = functional.linear(x.index_select(0, rows), joined.down)
                output.index_add_(0, rows, functional.linear(narrow, joined.up))
        return output
