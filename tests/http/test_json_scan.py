import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import limits
from baton.errors import RequestError
from baton.http.json_scan import JsonScan

TEXT = st.text('\\"[]{},a', max_size=8)
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def measure(value):
    """Its depth, and its strings, lists and objects."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    parts = [measure(each) for each in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(nodes for _, nodes in parts)


@given(VALUES, st.integers(1, 9))
def test_the_limits_are_exact_however_the_text_is_cut(value, chunk_bytes):
    text, (depth, nodes) = json.dumps(value).encode(), measure(value)

    def scan(most_depth, most_nodes):
        with patch.multiple(limits, MAX_JSON_DEPTH=most_depth, MAX_JSON_NODES=most_nodes):
            scanner = JsonScan()
            for start in range(0, len(text), chunk_bytes):
                scanner.feed(text[start : start + chunk_bytes])

    scan(depth, nodes)
    with pytest.raises(RequestError, match="nested deeper"):
        scan(depth - 1, nodes)
    with pytest.raises(RequestError, match="strings, lists and objects"):
        scan(depth, nodes - 1)
