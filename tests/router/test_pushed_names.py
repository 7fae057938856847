"""The router reads only the header of a push, so a large one costs its event loop nothing."""

import json
from base64 import b64encode

import pytest

from baton.router.fleet.spool import encoded_tensor_names


def encoded(header):
    text = json.dumps(header).encode()
    return b64encode(len(text).to_bytes(8, "little") + text + bytes(6)).decode()


@pytest.mark.parametrize("name", ["a", "ab", "abc"])
def test_what_follows_the_header_is_not_decoded(name):
    assert encoded_tensor_names(encoded({name: {}, "__metadata__": {}}) + "\N{SNOWMAN} is not base64") == {name}


def test_a_header_over_the_limit_is_not_parsed():
    assert encoded_tensor_names(encoded({"a": {}, "__metadata__": {"note": "x" * 2**23}})) == frozenset()
