"""Parsing an answer takes linear work, whatever its shape and however it is cut."""

import re
import sys
from pathlib import Path

import pytest

from baton.text import stream
from baton.text.chat.parser import AnswerParser
from baton.text.stream import StopStrings

SOURCE = str(Path(stream.__file__).parents[1])
TEXT_TYPES = str, re.Match
# The start, the part that is repeated, and the end. "@" stands for the marker that begins a call, "#" for a whole
# call, "S" and "s" for a call before and after the middle of a string, and "L" and "l" likewise for a list.
SHAPES = {
    "long string": ("S", "x}</ ", "s"),
    "long list": ("L", "{}, ", "l"),
    "unclosed call": ("L", "[", ""),
    "leading space": ("", " \n  ", "a"),
    "trailing space": ("a", " \n  ", "b"),
    "space after an opener": ("@", " \n  ", "b"),
    "openers": ("", "@", ""),
    "openers in prose": ("", "@ a", ""),
    "openers in a string": ("S", "@a", ""),
    "broken calls": ("", "L?", ""),
    "calls": ("", "#", ""),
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
        variables = frame.f_locals  # each access copies them
        attributes = getattr(variables.get("self"), "__dict__", {})
        work += 1
        for value in (*variables.values(), *attributes.values()):
            if isinstance(value, TEXT_TYPES) and id(value) not in seen:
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


@pytest.mark.parametrize("family", ["hermes", "llama3", "qwen_xml", "gemma4"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_streamed", [True, False])
def test_work_is_linear(writer_of, family, shape, is_streamed):
    layout = writer_of(family).layout()
    write = layout.tool_format.write
    parts = {"@": layout.tool_format.triggers[0], "#": write([("get", {})])}
    parts["S"], _, parts["s"] = write([("get", {"text": "7"})]).partition("7")
    parts["L"], _, parts["l"] = write([("get", {"items": [7]})]).partition("7")

    def parse(repeats):
        start, repeated, end = (re.sub("^[@#SsLl]", lambda found: parts[found[0]], part) for part in SHAPES[shape])
        pieces, parser = [start, *[repeated] * repeats, end], AnswerParser(layout)
        for piece in pieces if is_streamed else ["".join(pieces)]:
            parser.push(piece)
        parser.push("", is_last=True)

    assert count_work(lambda: parse(160)) < 4.4 * count_work(lambda: parse(40))


def test_text_that_stop_strings_hold_back_is_not_searched_again():
    def work_for_a_token(held_chars):
        stops = StopStrings([f"{'a' * held_chars}{number:02}{'a' * 20}" for number in range(64)])
        assert stops.push("a" * held_chars) == ""
        return count_work(lambda: stops.push("a"))

    stop_chars = 64 * (1000 - 100)  # each stop string is counted once
    assert work_for_a_token(1000) - work_for_a_token(100) < stop_chars + 10 * 1000
