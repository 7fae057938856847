"""Parsing a body in slices gives what parsing it whole gives."""

import asyncio
import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api import large_body
from baton.api.sglang.generate import GenerateBody
from baton.errors import RequestError
from baton.http import web

pytestmark = pytest.mark.fast

NESTED = st.recursive(st.integers(-1, 999) | st.sampled_from([0.5, None, "a,]"]), st.lists, max_leaves=12)
IDS = st.lists(st.integers(0, 999))
VALUES = IDS | st.lists(IDS) | st.lists(st.lists(IDS, max_size=4), max_size=4) | NESTED


def outcome(parse):
    try:
        return parse()
    except RequestError as error:
        return error.field.partition("[")[0]


@given(st.sampled_from(["input_ids", "input_embeds"]), VALUES, st.integers(1, 20), st.sampled_from([None, 1]))
def test_however_it_is_cut(field, value, slice_bytes, indent):
    body = json.dumps({"stream": True, field: value, "unknown": [1]}, indent=indent).encode()
    with patch.multiple(large_body, _SLICE_BYTES=slice_bytes, _SMALL_BODY_BYTES=0):
        sliced = outcome(lambda: asyncio.run(large_body.parse(body, GenerateBody)))
    assert sliced == outcome(lambda: web.parse(body, GenerateBody))
