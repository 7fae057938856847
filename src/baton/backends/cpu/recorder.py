"""An `Ops` implementation that records a forward pass as native calls, for the C++ side to replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple, cast

import numpy as np

from baton.backends.cpu import _native
from baton.backends.cpu.activations import Buffer, View
from baton.backends.cpu.links import LinkSpec
from baton.backends.cpu.offsets import LayerPlace
from baton.backends.cpu.packing import Bias, Biases, InputOrders, Matrices, Matrix
from baton.backends.groups import GroupName, Groups
from baton.errors import SetupError
from baton.layout import AttentionState, HiddenState, LatentState, PoolLayout, RecurrentState, uses_state_pages
from baton.layout.parallel import ExpertShards
from baton.ops.formats import Format
from baton.ops.protocol import Activation, ClampedSwiGLU, Expert, Gating, Pooling, Projection, Routing, Weight

_FUSED_ACTIVATIONS = ("silu", "gelu", "sigmoid")  # which a GEMM's epilogue can apply to a gate
_NO_FLOATS = np.zeros(0, np.float32)


class NativeCall(NamedTuple):
    """A call to a method of the native `Machine`. `ProgramSpec.build` resolves its arguments to offsets."""

    op: str
    arguments: tuple[object, ...]

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        for argument in self.arguments:
            if isinstance(argument, Matrix | Matrices):
                return argument.each if isinstance(argument, Matrices) else (argument,)
        return ()


class _Results(NamedTuple):
    """What `linear` gives for projections of unlike formats, which are separate GEMMs. Only `split` takes it."""

    each: list[View]


@dataclass
class Recorder:
    pool: PoolLayout
    calls: list[NativeCall]
    integer_format: Callable[[Weight], Format | None] = lambda weight: None
    groups: Groups = Groups()

    def embed(self, table: Weight, scale: float = 1.0, first_token: int = 0, takes_given: bool = True) -> View:
        tokens, width = table.shape
        buffer = Buffer(width, per_sample_row=False)
        return self._record_into(buffer, "embed", self._matrix(table), scale, first_token, tokens, takes_given)

    def given_embeddings(self, first_column: int, width: int) -> View:
        return self._record_into(Buffer(width, per_sample_row=False), "given_embeddings", first_column)

    def concatenate(self, x: View, y: View) -> View:
        return self._record("concatenate", x, y, width=x.width + y.width)

    def embed_positions(self, table: Weight) -> View:
        positions, width = table.shape
        return self._record_into(Buffer(width, per_sample_row=False), "embed_positions", self._matrix(table), positions)

    def embed_token_types(self, table: Weight) -> View:
        return self._record_into(Buffer(table.shape[1], per_sample_row=False), "embed_token_types", self._matrix(table))

    def rms_norm(self, x: View, scale: Weight | None, epsilon: float, group: int | None = None) -> View:
        group = group or (scale.shape[0] if scale else x.width)
        return self._record("rms_norm", x, scale or np.ones(group, np.float32), epsilon, group)

    def layer_norm(self, x: View, scale: Weight, bias: Weight | None, epsilon: float) -> View:
        return self._record("layer_norm", x, scale, bias or np.zeros(x.width, np.float32), epsilon)

    def linear(self, x: View, *projections: Projection, add: View | None = None) -> View:
        runs = [list(run) for _, run in groupby(projections, lambda each: self._fusion_key(each.weight))]
        if len(runs) == 1:
            return self._product(x, projections, gate=None, add=add)
        assert add is None
        results = [self.split(self._product(x, run, None, None), [each.outputs for each in run]) for run in runs]
        return cast(View, _Results([view for views in results for view in views]))

    def gated_linear(self, x: View, gate: Projection, up: Projection, activation: Activation = "silu") -> View:
        if activation not in _FUSED_ACTIVATIONS or self._fusion_key(gate.weight) != self._fusion_key(up.weight):
            return self.gate(self.linear(x, up), self.linear(x, gate), activation)
        return self._product(x, (gate, up), _native.Activation[activation], add=None)

    def head_linear(self, x: View, weight: Weight, heads: int) -> View:
        return self._record("head_linear", x, Matrix((weight,), heads=heads), heads, width=weight.shape[0])

    def add(self, x: View, y: View, scale: float = 1.0) -> View:
        return self._record("add", x, y, scale)

    def scale(self, x: View, factor: Weight | float) -> View:
        return self._record("scale", x, factor if isinstance(factor, Weight) else np.array([factor], np.float32))

    def scale_by_position(self, x: View, growth: float, period: int) -> View:
        return self._record("scale_by_position", x, growth, period)

    def activate(self, x: View, activation: Activation) -> View:
        return self._record("activate", x, _native.Activation[activation])

    def gate(self, x: View, gates: View, activation: Gating) -> View:
        if isinstance(activation, ClampedSwiGLU):
            return self._record("clamped_swiglu", x, gates, *activation)
        return self._record("gate", x, gates, _native.Activation[activation])

    def split(self, x: View | _Results, widths: Sequence[int]) -> list[View]:
        if isinstance(x, _Results):
            assert [view.width for view in x.each] == list(widths)
            return x.each
        starts = accumulate(widths, initial=x.first_column)
        return [View(x.buffer, start, width) for start, width in zip(starts, widths, strict=False)]

    def rotary_angles(self, frequencies: Sequence[float], scale: float = 1.0, axes: Sequence[int] = ()) -> View:
        buffer = Buffer(2 * len(frequencies), per_sample_row=False)
        return self._record_into(buffer, "rotary_angles", np.array(frequencies, np.float32), scale, list(axes))

    def rotary(self, x: View, angles: View, head_dim: int) -> View:
        return self._record("rotary", x, angles, head_dim)

    def attention(
        self, queries: View, keys: View, values: View, layer: int, scale: float, sinks: Weight | None = None
    ) -> View:
        self.store_kv(keys, values, layer)
        return self._attend(queries, layer, scale, self._attention_state(layer).window, sinks=sinks)

    def shared_attention(self, queries: View, layer: int, scale: float) -> View:
        return self._attend(queries, layer, scale, self._attention_state(layer).window)

    def bidirectional_attention(
        self, queries: View, keys: View, values: View, layer: int, scale: float, radius: int | None = None
    ) -> View:
        self.store_kv(keys, values, layer)
        return self._attend(queries, layer, scale, None if radius is None else radius + 1, is_causal=False)

    def latent_attention(
        self, queries: View, rotary_queries: View, latents: View, rotary_keys: View, layer: int, scale: float
    ) -> View:
        state, place = self.pool.pages.layers[layer], self._place(layer)
        assert isinstance(state, LatentState)
        self.store_kv(rotary_keys, latents, layer)
        seen = None, self.pool.pages.first_key(layer), True
        return self._record("attend", queries, rotary_queries, place, state.rank, *seen, scale, _NO_FLOATS)

    def store_kv(self, keys: View, values: View, layer: int) -> None:
        state = self.pool.pages.layers[layer]
        assert isinstance(state, AttentionState | LatentState)
        dims = (state.rank, state.rotary_dim) if isinstance(state, LatentState) else (state.head_dim, None)
        self.calls.append(NativeCall("store_kv", (keys, values, self._place(layer), *dims)))

    def store_hidden_states(self, x: View, layer: int) -> None:
        self.calls.append(NativeCall("store_hidden_states", (x, self._place(layer))))

    def previous_hidden_states(self, layer: int) -> View:
        state = self.pool.pages.layers[layer]
        assert isinstance(state, HiddenState)
        buffer = Buffer(state.width, per_sample_row=False)
        return self._record_into(buffer, "previous_hidden_states", self._place(layer))

    def route(self, logits: View, routing: Routing) -> View:
        vectors = (routing.bias or _NO_FLOATS, routing.expert_scales or _NO_FLOATS)
        scoring = (routing.scoring == "softmax", routing.normalizes, routing.scale, *vectors)
        grouping = (routing.groups, routing.top_groups, routing.scores_per_group)
        return self._record("route", logits, *scoring, *grouping, width=2 * routing.top_k)

    def experts(
        self,
        x: View,
        routes: View,
        experts: Sequence[Expert],
        add: View,
        shards: ExpertShards | None = None,
        activation: Gating = "silu",
    ) -> View:
        own, every = (shards.own.experts, shards.whole.experts) if shards else (range(len(experts)),) * 2

        def group(x: View) -> View:
            copies = replace(x.buffer, width=x.width, copies=routes.width // 2)
            return self._record_into(copies, "group_by_expert", x, routes, len(every), own.start, own.stop)

        def multiply(
            x: View, each: Sequence[Sequence[Projection]], gate: Activation | None = None, is_grouped: bool = False
        ) -> View:
            matrices = _alike([self._matrix(*(part.weight for part in parts), gated=bool(gate)) for parts in each])
            biases = Biases(tuple(map(Bias.of, matrices.each, each)))
            if is_grouped:
                x = self._input_for(matrices, x)
            elif matrices.each[0].is_reordered:  # each expert has an order of its own
                x = self._input_for(matrices, group(x))
            else:
                x = group(self._input_for(matrices, x))  # rounded once, and not once for each copy
            fused = gate and _native.Activation[gate]
            return self._record("expert_linear", x, matrices, biases, fused, width=matrices.each[0].outputs)

        inputs = [expert.inputs for expert in experts]
        if not experts[0].gate:
            x = self.activate(multiply(x, inputs), cast(Activation, activation))
        elif any(self._fusion_key(gate.weight) != self._fusion_key(up.weight) for gate, up in inputs):
            gates, ups = (multiply(x, [parts[index : index + 1] for parts in inputs]) for index in range(2))
            x = self.gate(ups, gates, activation)
        elif activation in _FUSED_ACTIVATIONS:
            x = multiply(x, inputs, activation)
        else:
            gates, ups = self.split(multiply(x, inputs), [experts[0].up.outputs] * 2)
            x = self.gate(ups, gates, activation)
        if shards and x.width < (depth := experts[0].down.weight.shape[1]):
            posted = self._post_copies(x, [(each.experts, each.inner) for each in shards.each])
            x = self._record_into(replace(x.buffer, width=depth), "gather_copies", *posted)
        x = multiply(x, [[expert.down] for expert in experts], is_grouped=True)
        if not shards:
            return self._record_into(replace(add.buffer, width=x.width), "combine_experts", x, routes, add)
        if own == every and not self.groups.data:  # its columns' sums are whole, and fewer to send than the copies
            add = self.split(add, widths := [len(each.hidden) for each in shards.each])[shards.rank]
            x = self._record_into(replace(add.buffer, width=x.width), "combine_experts", x, routes, add)
            return self.gather_columns(x, widths)
        posted = self._post_copies(x, [(each.experts, each.hidden) for each in shards.each])
        replica = self.groups.data.member if self.groups.data else 0
        return self._record_into(replace(add.buffer, width=add.width), "combine_copies", *posted, routes, replica, add)

    def short_convolution(
        self, x: View, weight: Weight, layer: int, bias: Weight | None = None, activation: Activation = "silu"
    ) -> View:
        return self._record(
            "short_convolution", x, weight, bias or _NO_FLOATS, _native.Activation[activation], self._place(layer)
        )

    def gated_delta(self, x: View, write: View, step: View, rate: Weight, bias: Weight, layer: int) -> View:
        return self._scan(x, layer, write, step, rate, bias, _NO_FLOATS)

    def selective_scan(self, x: View, step: View, rate: Weight, bias: Weight, skip: Weight, layer: int) -> View:
        return self._scan(x, layer, None, step, rate, bias, skip)

    def sampled_rows(self, x: View, pooling: Pooling = "last") -> View:
        return self._record_into(Buffer(x.width, per_sample_row=True), "sampled_rows", x, _native.Pooling[pooling])

    def report_hidden_state(self, x: View) -> None:
        self.calls.append(NativeCall("report_hidden_state", (x,)))

    def all_reduce(self, x: View) -> View:
        link = self._post("tensor", x, x.width)
        return self._record_into(replace(x.buffer, width=x.width), "all_reduce", link)

    def gather_columns(self, x: View, widths: Sequence[int]) -> View:
        link = self._post("tensor", x, max(widths))
        return self._record_into(replace(x.buffer, width=sum(widths)), "gather_columns", link, list(widths))

    def gather_rows(self, x: View) -> View:
        assert self.groups.data is not None
        if not any(call.op == "count_rows" for call in self.calls):
            self.calls.append(NativeCall("count_rows", (LinkSpec("data", 2),)))
        buffer = replace(x.buffer, width=x.width, members=self.groups.data.size)
        return self._record_into(buffer, "gather_rows", self._post("data", x, x.width), x)

    def send(self, x: View) -> None:
        link = self._post("downstream", x, x.width)
        self.calls.append(NativeCall("send", (link, x)))

    def receive(self, width: int) -> View:
        return self._record_into(Buffer(width, per_sample_row=False), "receive", LinkSpec("upstream", width))

    def sample(self, logits: View) -> None:
        self.calls.append(NativeCall("sample", (logits,)))

    def _attention_state(self, layer: int) -> AttentionState:
        state = self.pool.pages.layers[layer]
        assert isinstance(state, AttentionState)
        return state

    def _attend(
        self,
        queries: View,
        layer: int,
        scale: float,
        window: int | None,
        is_causal: bool = True,
        sinks: Weight | None = None,
    ) -> View:
        place, head_dim = self._place(layer), self._attention_state(layer).head_dim
        seen = window, self.pool.pages.first_key(layer), is_causal
        return self._record("attend", queries, None, place, head_dim, *seen, scale, sinks or _NO_FLOATS)

    def _scan(self, x: View, layer: int, *arguments: object) -> View:
        state = self.pool.pages.layers[layer]
        assert isinstance(state, RecurrentState)
        width = state.heads * state.values_per_head * state.value_dim
        return self._record("scan", x, *arguments, self._place(layer), state.convolution_bytes, width=width)

    def _post(self, group: GroupName, x: View, row_floats: int) -> LinkSpec:
        link = LinkSpec(group, row_floats * x.buffer.members)
        self.calls.append(NativeCall("post", (link, x, row_floats)))
        return link

    def _post_copies(self, x: View, parts: Sequence[tuple[range, range]]) -> tuple[LinkSpec, list[tuple[int, ...]]]:
        """`parts` is each rank's experts and columns."""
        row_floats = max(len(columns) for _, columns in parts)
        link = LinkSpec(self.groups.name_for_experts, row_floats * x.buffer.members * x.buffer.copies)
        self.calls.append(NativeCall("post_copies", (link, x, row_floats)))
        return link, [(experts.start, experts.stop, columns.start, len(columns)) for experts, columns in parts]

    def _place(self, layer: int) -> LayerPlace:
        pages = self.pool.pages
        state = pages.layers[layer]
        is_state = uses_state_pages(state)
        return LayerPlace(
            offset_bytes=self.pool.start_bytes(0, is_state) + pages.offset_bytes(layer),
            page_stride_bytes=pages.state_stride_bytes if is_state else pages.page_stride_bytes,
            heads=state.heads,
            head_bytes=pages.head_bytes(state),
            format=_native.StateFormat[pages.dtype_of(state)],
            is_state=is_state,
        )

    def _product(
        self, x: View, projections: Sequence[Projection], gate: _native.Activation | None, add: View | None
    ) -> View:
        matrix = self._matrix(*(projection.weight for projection in projections), gated=gate is not None)
        bias = Bias.of(matrix, projections)
        if x.buffer.members == 1:  # a rank does not know the adapters of others' rows
            self.calls.append(NativeCall("reduce_for_adapters", (x, matrix)))
        return self._record("linear", self._input_for(matrix, x), matrix, bias, gate, add, width=matrix.outputs)

    def _matrix(self, *parts: Weight, gated: bool = False) -> Matrix:
        return Matrix(parts, self.integer_format(parts[0]), gated)

    def _fusion_key(self, weight: Weight) -> object:
        """Weights with equal keys can be parts of one matrix."""
        found = self.integer_format(weight)
        return weight if found and found.is_reordered else found

    def _input_for(self, matrices: Matrix | Matrices, x: View) -> View:
        each = matrices.each if isinstance(matrices, Matrices) else (matrices,)
        if each[0].is_reordered:
            orders = InputOrders(tuple(matrix.parts[0] for matrix in each))
            x = self._record("reorder", x, orders, isinstance(matrices, Matrices))
        if (form := each[0].input_form) == _native.InputForm.floats:
            return x
        return self._record("quantize", x, form, width=_native.input_floats(form, x.width))

    def _record(self, op: str, x: View, *arguments: object, width: int | None = None) -> View:
        """An op whose output has the rows of x, and its width unless another is given."""
        return self._record_into(replace(x.buffer, width=width or x.width), op, x, *arguments)

    def _record_into(self, buffer: Buffer, op: str, *arguments: object) -> View:
        output = View(buffer, 0, buffer.width)
        self.calls.append(NativeCall(op, (*arguments, output)))
        return output


def _alike(experts: list[Matrix]) -> Matrices:
    """One op prepares the inputs of all of a layer's experts."""
    for other in experts:
        if (other.input_form, other.is_reordered) != (experts[0].input_form, experts[0].is_reordered):
            raise SetupError(
                f"{experts[0].parts[0].name} and {other.parts[0].name} are quantized in unlike ways. "
                "Use a checkpoint in which a layer's experts are alike."
            )
    return Matrices(tuple(experts))
