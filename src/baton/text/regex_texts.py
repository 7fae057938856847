"""Lists the texts that a simple regex stands for. The regex is never run, so it may be a caller's."""

import re
from collections.abc import Callable, Iterator
from itertools import islice, product
from re import _parser  # type: ignore[attr-defined]
from typing import Any

Special = Callable[[str, Any, dict[int, str]], list[str] | None]  # from a node and the groups' names, to its texts

_START, _END = "\0^", "\0$"
_MAX_PATTERN_CHARS = 1024
_MAX_REPEATS = 8
_MAX_MATCHES = 64


def texts_of(pattern: str, most: int, special: Special) -> list[str]:
    """The first few texts. `special` may give any node's own. Raises ValueError or re.error if it cannot list them."""
    parsed = _parser.parse(pattern, re.DOTALL)
    names = {number: name for name, number in parsed.state.groupdict.items()}

    def sequence(nodes: Any) -> list[str]:
        options = [
            special(str(kind), value, names) or list(islice(node(str(kind), value), most)) for kind, value in nodes
        ]
        texts = list(map("".join, islice(product(*options), most)))
        if any(len(text) > _MAX_PATTERN_CHARS for text in texts):
            raise ValueError("it stands for too long a text")
        return texts

    def node(kind: str, value: Any) -> Iterator[str]:
        match kind:
            case "LITERAL":
                yield chr(value)
            case "RANGE":
                yield from map(chr, range(value[0], value[1] + 1))
            case "IN":
                yield from (text for each in value for text in sequence([each]))
            case "BRANCH":
                yield from (text for branch in value[1] for text in sequence(branch))
            case "SUBPATTERN":
                yield from sequence(value[3])
            case "MAX_REPEAT" | "MIN_REPEAT" if value[1] <= _MAX_REPEATS:
                texts = sequence(value[2])
                for times in range(value[1], value[0] - 1, -1):
                    yield from map("".join, product(texts, repeat=times))
            case _:
                raise ValueError("it has free text in it")

    return sequence(parsed)


def finite_matches(pattern: str, most: int) -> set[str] | None:
    """All the texts in which the pattern is found. None if there are more than `most`, or it is too intricate."""

    def anchor(kind: str, value: Any, names: dict[int, str]) -> list[str] | None:
        return [{"AT_BEGINNING": _START, "AT_END": _END}.get(str(value), "")] if kind == "AT" else None

    try:
        texts = texts_of(pattern, min(most, _MAX_MATCHES) + 1, anchor) if len(pattern) <= _MAX_PATTERN_CHARS else []
    except (ValueError, OverflowError, re.error):
        return None
    if not 0 < len(texts) <= min(most, _MAX_MATCHES) or not all(
        text.startswith(_START) and text.endswith(_END) for text in texts
    ):
        return None
    return {text.replace(_START, "").replace(_END, "") for text in texts}
