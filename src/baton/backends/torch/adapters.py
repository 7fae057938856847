"""LoRA adapters on the device, and the rows of a step that each applies to."""

from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.torch.device import Device
from baton.core.step import StepPlan
from baton.ops.adapter import AdapterWeights, LoraFactors
from baton.ops.protocol import Model, Projection
from baton.ops.trace import calls_of

Product = tuple[Projection, ...]  # the projections that one op fuses into a GEMM

MOST_GRAPH_RANK = 1024  # of a product's fused factors; a step with a larger adapter uses no graph


class StepAdapters(Protocol):
    def switch_to_sample_rows(self) -> None: ...

    def apply(self, x: Tensor, product: Product, output: Tensor) -> Tensor:
        """Adds to `output`, in place."""


class _FusedFactors(NamedTuple):
    down: Tensor  # the projections' lora_A factors, stacked
    up: Tensor  # their lora_B factors, block-diagonal


class DeviceLoras:
    def __init__(self, model: Model, device: Device, dtype: torch.dtype) -> None:
        products = dict.fromkeys(call.projections for call in calls_of(model) if call.projections)
        self.product_indices = {product: index for index, product in enumerate(products)}
        self._device = device
        self._dtype = dtype
        self._loaded: dict[int, dict[Product, _FusedFactors]] = {}
        self._pointer_tables: dict[int, Tensor] = {}  # [product][lora_A's address, lora_B's, the rank]

    def add(self, number: int, adapter: AdapterWeights) -> None:
        products = {}
        for product in self.product_indices:
            factors = [adapter.factors(projection.weight) for projection in product]
            if any(factors):
                products[product] = self._join(product, factors)
        if all(len(each.down) <= MOST_GRAPH_RANK for each in products.values()):
            entries = np.zeros((len(self.product_indices), 3), np.int64)
            for product, (down, up) in products.items():
                entries[self.product_indices[product]] = down.data_ptr(), up.data_ptr(), len(down)
            self._pointer_tables[number] = self._device.upload(entries)
        self._loaded[number] = products

    def remove(self, number: int) -> None:
        del self._loaded[number]
        self._pointer_tables.pop(number, None)

    def pointer_table_address(self, number: int) -> int | None:
        """Where a graph's kernels find the adapter's factors. 0 for the base model, and None if they cannot use it."""
        return self._pointer_tables[number].data_ptr() if number in self._pointer_tables else None if number else 0

    def for_step(self, plan: StepPlan) -> StepAdapters:
        if not any(segment.adapter for segment in plan.segments):
            return RowGroupAdapters([], [])
        numbers = [segment.adapter for segment in plan.segments for _ in segment.tokens]
        return RowGroupAdapters(
            self._group(numbers), self._group([numbers[sample_row.row] for sample_row in plan.sample_rows])
        )

    def _group(self, numbers: list[int]) -> list["_Group"]:
        rows = defaultdict(list)
        for row, number in enumerate(numbers):
            rows[number].append(row)
        return [_Group(self._loaded[each], self._device.upload(np.array(rows[each]))) for each in rows if each]

    def _join(self, product: Product, factors: list[LoraFactors | None]) -> _FusedFactors:
        downs, ups = [], []
        for projection, own in zip(product, factors, strict=True):
            downs += [torch.tensor(own.down.copy())] if own else []
            ups.append(torch.tensor(own.up.copy()) if own else torch.empty(projection.outputs, 0))
        up: Tensor = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
        joined = _FusedFactors(
            *(each.to(self._device.torch, self._dtype).contiguous() for each in (torch.cat(downs), up))
        )
        if not all(factor.isfinite().all() for factor in joined):
            names = " or ".join(each.weight.name for each, own in zip(product, factors, strict=True) if own)
            raise ValueError(f"the adapter's factors for {names} must be finite in {self._dtype}")
        return joined


class _Group(NamedTuple):
    products: dict[Product, _FusedFactors]
    rows: Tensor


class RowGroupAdapters:
    """Two GEMMs for each adapter in the step."""

    def __init__(self, of_tokens: list[_Group], of_sample_rows: list[_Group]) -> None:
        self._groups = of_tokens
        self._of_sample_rows = of_sample_rows

    def switch_to_sample_rows(self) -> None:
        self._groups = self._of_sample_rows

    def apply(self, x: Tensor, product: Product, output: Tensor) -> Tensor:
        for products, rows in self._groups:
            if joined := products.get(product):
                narrow = functional.linear(x.index_select(0, rows), joined.down)
                output.index_add_(0, rows, functional.linear(narrow, joined.up).to(output.dtype))
        return output
