"""Any two ways of sharing a model out agree on which byte is which."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.layout import AttentionState, LatentState, PageLayout, RecurrentState, uses_state_pages
from baton.layout.parallel import Parallelism, Shard, spans

pytestmark = pytest.mark.fast


@st.composite
def layouts_and_two_splits(draw):
    tensor_sizes = draw(st.tuples(*[st.sampled_from([1, 2, 3, 4, 6, 8])] * 2))
    head_counts = [n for n in range(1, 25) if all(n % size == 0 or size % n == 0 for size in tensor_sizes)]
    heads, small = st.sampled_from(head_counts), st.integers(1, 2)
    states = st.one_of(
        st.builds(AttentionState, heads, small, st.sampled_from([None, 5])),
        st.builds(LatentState, small, small),
        st.builds(RecurrentState, heads, small, small, small, st.just(2)),
    )
    layers = tuple(draw(st.lists(states, min_size=1, max_size=5)))
    whole = PageLayout(layers, draw(small), "float16", draw(st.sampled_from(["float32", "bfloat16"])))
    return whole, *(Parallelism(size, draw(st.integers(1, len(layers)))) for size in tensor_sizes)


def meaning_of_page(whole, shard, is_state):
    """(layer, head, byte) for each byte of a rank's page, worked out from the layout's description alone."""
    return [
        (layer, head, byte)
        for layer in shard.layers(len(whole.layers))
        if uses_state_pages(state := whole.layers[layer]) == is_state
        for head in shard.heads_of(state)
        for byte in range(whole.head_bytes(state))
    ]


@settings(max_examples=150)
@given(layouts_and_two_splits(), st.booleans())
def test_every_destination_byte_is_written_once_from_the_right_source(case, is_state):
    whole, source_sizes, target_sizes = case
    sources = {shard: meaning_of_page(whole, shard, is_state) for shard in source_sizes.shards()}
    for target in target_sizes.shards():
        layout = target.layout(whole)
        page = [[] for _ in range(layout.state_bytes if is_state else layout.page_bytes)]
        for source, meanings in sources.items():
            for source_bytes, target_bytes, size_bytes in spans(whole, source, target, is_state):
                for byte in range(size_bytes):
                    page[target_bytes + byte].append(meanings[source_bytes + byte])
        assert page == [[meaning] for meaning in meaning_of_page(whole, target, is_state)]


@given(layouts_and_two_splits())
def test_the_ranks_between_them_keep_all_of_the_state(case):
    whole, sizes, _ = case
    for is_state in (False, True):
        kept = {meaning for shard in sizes.shards() for meaning in meaning_of_page(whole, shard, is_state)}
        assert kept == set(meaning_of_page(whole, Shard(), is_state))


def test_equal_layouts_move_a_page_in_one_piece():
    whole, shard = (
        PageLayout((AttentionState(4, 8), LatentState(6, 2)) * 3, 16, "float16"),
        Shard(Parallelism(2), index=1),
    )
    assert spans(whole, shard, shard, False) == [(0, 0, shard.layout(whole).page_bytes)]
    assert spans(whole, replace(shard, index=0), shard, False) == []
