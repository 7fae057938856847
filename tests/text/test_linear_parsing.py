"""Parsing an answer takes linear work, whatever its shape and however it is cut."""

import re
import sys
from pathlib import Path

import pytest

from baton.api.openai.chat_reply import MessageParser
from baton.text import parsers
from baton.text.parsers import ReasoningParser, ToolCallParser
from baton.text.stop_scope import ChatLayout, StopScope
from baton.text.stream import StopStrings
from baton.text.tool_formats import HERMES, LLAMA3, MISTRAL

pytestmark = pytest.mark.fast

SOURCE = str(Path(parsers.__file__).parents[1])
CALL = '@{"name": "f", "arguments": '
# The start, the part that is repeated, and the end. "@" stands for the opener.
SHAPES = {
    "long string": (CALL + '{"a": "', 'x}\\" ', '"}}'),
    "long list": (CALL + '{"a": [', "{}, ", "1]}}"),
    "unclosed call": (CALL, '{"a": ', ""),
    "leading space": ("", " \n  ", "a"),
    "trailing space": ("a", " \n  ", "b"),
    "space after an opener": ("@", " \n  ", "b"),
    "openers": ("", "@", ""),
    "openers in prose": ("", "@ a", ""),
    "openers in a string": ('@{"', "@a", ""),
    "broken calls": ("", '@{"a": ["', ""),
    "unknown calls": ("", '@{"name": "x"}', ""),
    "calls": ("", CALL + "{}}", ""),
    "reasoning": ("<think>", "a </", "</think>b"),
    "space in reasoning": ("<think>a", " \n  ", "</think>b"),
}


def count_work(run):
    """Lines run, and the characters of each string made or matched."""
    seen, work = {}, 0

    def trace(frame, event, result):
        nonlocal work
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        work += 1
        for value in (*frame.f_locals.values(), *attributes.values()):
            if isinstance(value, str | re.Match) and id(value) not in seen:
                seen[id(value)] = value
                work += len(value if isinstance(value, str) else value[0])
        return trace

    earlier_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(earlier_trace)
    return work


@pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL], ids=["hermes", "llama3", "mistral"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_streamed", [True, False])
def test_work_is_linear(form, shape, is_streamed):
    def parse(repeats):
        start, repeated, end = (part.replace("@", form.opener) for part in SHAPES[shape])
        pieces = [start, *[repeated] * repeats, end]
        parser = MessageParser(ReasoningParser(is_open=False), ToolCallParser(form, {"f"}), holds_reasoning=True)
        scope = StopScope(ChatLayout(False, form), stops_at_end_of_reasoning=False)
        for piece, is_last in [*((each, False) for each in (pieces if is_streamed else ["".join(pieces)])), ("", True)]:
            parser.push(piece, is_last=is_last)
            list(scope.push(piece, is_last=is_last))

    assert count_work(lambda: parse(160)) < 4.4 * count_work(lambda: parse(40))


def test_text_that_stop_strings_hold_back_is_not_searched_again():
    def work_for_a_token(held_chars):
        stops = StopStrings([f"{'a' * held_chars}{number:02}{'a' * 20}" for number in range(64)])
        assert stops.push("a" * held_chars) == ""
        return count_work(lambda: stops.push("a"))

    stop_chars = 64 * (1000 - 100)  # each stop string is counted once
    assert work_for_a_token(1000) - work_for_a_token(100) < stop_chars + 10 * 1000
