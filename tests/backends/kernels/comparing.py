"""Runs the same ops on the plain backend and on the kernels, and compares what they give and what they store."""

from functools import cache

import torch
from msgspec.structs import replace

from baton.backends.torch.batch import DeviceBatch, pack, upload
from baton.backends.torch.device import Device
from baton.backends.torch.kernels.ops import TritonOps
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.weights import ExpertStack
from baton.core.step import NO_PAGE, Segment, StepPlan
from baton.layout import PageLayout, PoolLayout, RecurrentState, reach_tokens, uses_state_pages

DEVICE = Device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = ["float32", "float16", *["bfloat16"] * DEVICE.is_gpu]  # the interpreter's bfloat16 is wrong
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # 16-bit: four steps of the dtype
TOLERANCES[torch.int8] = 4e-3  # a value that lies at a tie may round to the next level
PADDING, EMPTY = Segment(0, [0], [NO_PAGE], state_pages=[NO_PAGE]), Segment(0, [], [])
_DRAFT_PAGES = 3


def random(*shape, dtype="float32"):
    return torch.randn(shape).to(DEVICE.torch, getattr(torch, dtype))


def columns(rows, *widths, dtype):
    """Strided views, as `split` gives."""
    return random(rows, sum(widths), dtype=dtype).split(widths, dim=1)


def assert_close(actual, expected, *dtypes):
    tolerance = max(TOLERANCES[dtype] for dtype in (expected.dtype, *dtypes))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


class RandomWeights:
    def __init__(self, dtype):
        self.dtype = getattr(torch, dtype)
        self.vector = cache(lambda weight: random(*weight.shape))
        self._values = cache(lambda weight: random(*weight.shape, dtype=dtype) / weight.shape[1] ** 0.5)

    def matrices(self, *parts):
        return [torch.cat([self._values(part) for part in parts])]

    def experts(self, experts):
        halves = [expert.inputs for expert in experts], [[expert.down] for expert in experts]
        matrices = (
            torch.stack([self.matrices(*(part.weight for part in parts))[0] for parts in half]) for half in halves
        )
        biases = (
            torch.stack([torch.cat([self.vector(part.bias) for part in parts]) for parts in half]).to(self.dtype)
            if experts[0].up.bias
            else None
            for half in halves
        )
        return ExpertStack(*matrices, *biases)

    def bias(self, *projections):
        return None

    def is_rounded(self, weight):
        return False


def both_ops(dtype):
    """The plain ops and the kernels, for ops that keep no state."""
    torch.manual_seed(0)
    arguments = upload(StepPlan((), ()), DEVICE), RandomWeights(dtype), random(0), None, None
    return TorchOps(*arguments), TritonOps(*arguments)


class Pools:
    """Two pools of NaN with a layer of this state as their layer 1. Each sequence has scattered pages of its own."""

    def __init__(self, state, page_size, dtype, state_dtype, lengths):
        torch.manual_seed(0)
        self._state, self._page_size, self._weights = state, page_size, RandomWeights(dtype)
        self._state_dtype = getattr(torch, state_dtype)
        sizes = [-(-length // page_size) for length in lengths]
        self._draft_pages = [sum(sizes) + index for index in range(_DRAFT_PAGES)]
        self._tables = [table.tolist() for table in torch.randperm(sum(sizes)).split(sizes)]
        self._starts = [0] * len(lengths)
        pages = PageLayout((state, state), page_size, state_dtype, state_dtype)
        self._layout = PoolLayout(pages, count := sum(sizes) + _DRAFT_PAGES, count * uses_state_pages(state))
        self._plain = torch.full([self._layout.size_bytes], 255, dtype=torch.uint8, device=DEVICE.torch)
        self._kernels = self._plain.clone()

    def fill(self, lengths, op, inputs):
        """Go on with each sequence by the plain op alone, which is quicker."""
        segments = self._advance(lengths)
        op(self._ops(TorchOps, self._plain, segments), *inputs(sum(lengths)))
        self._kernels.copy_(self._plain)

    def compare(self, lengths, op, inputs, padding=0, graph_context=None, drafts=0):
        """Go on with each sequence by both. Only the kernels get the padding rows. The first ends in the drafts."""
        segments, rows = self._advance(lengths), sum(lengths)
        if drafts:
            segments[0] = replace(segments[0], draft_state_pages=self._draft_pages[:drafts])
        tensors = inputs(rows + padding)
        expected = op(self._ops(TorchOps, self._plain, segments), *(x[:rows] for x in tensors))
        segments += [PADDING] * padding + [EMPTY] * bool(graph_context)
        actual = op(self._ops(TritonOps, self._kernels, segments, graph_context), *tensors)
        assert actual.isfinite().all()
        assert_close(actual[:rows], expected, self._state_dtype)
        self._compare_pools()

    def _compare_pools(self):
        layout, is_state = self._layout, uses_state_pages(self._state)
        head_bytes, pools = layout.pages.head_bytes(self._state), (self._kernels, self._plain)
        if self._state_dtype == torch.int8:
            assert (self._kernels != self._plain).sum() <= 0.002 * (self._plain != 255).sum()
            self._kernels.copy_(self._plain)
            return
        assert torch.equal(*(pool.view(torch.int32) == -1 for pool in pools))  # the same bytes are unwritten
        pages = [pool[layout.start_bytes(0, is_state) :].view(layout.page_count, -1) for pool in pools]
        heads = [each[:, : layout.page_bytes(is_state)].unflatten(1, (-1, head_bytes)) for each in pages]
        skip_bytes = self._state.convolution_bytes if isinstance(self._state, RecurrentState) else 0
        assert torch.equal(*(each[:, :, :skip_bytes] for each in heads))
        assert_close(*(each[:, :, skip_bytes:].view(self._state_dtype) for each in heads), self._weights.dtype)
        self._kernels.copy_(self._plain)

    def _advance(self, lengths):
        segments = []
        for index, length in enumerate(lengths):
            start, end = self._starts[index], self._starts[index] + length
            self._starts[index] = end
            if length:
                table = self._tables[index][: -(-end // self._page_size)]
                segments.append(Segment(start, [0] * length, table, state_pages=self._state_pages(table, start)))
        return segments

    def _state_pages(self, table, start):
        """Without those out of reach, nor some of those in which a recurrent layer could save."""
        if (reach := reach_tokens(self._state)) is None:
            return []
        first, is_recurrent = max(start - reach, 0) // self._page_size, isinstance(self._state, RecurrentState)
        unsaved = range(first + 2, len(table) - 1, 3) if is_recurrent else ()
        return [NO_PAGE if entry < first or entry in unsaved else page for entry, page in enumerate(table)]

    def _ops(self, kind, pool, segments, graph_context=None):
        plan = StepPlan(tuple(segments), ())
        batch = DeviceBatch(plan, DEVICE.upload(pack(plan)), graph_context)
        if kind is TritonOps:
            batch.plan = None
        return kind(batch, self._weights, pool, self._layout, None)
