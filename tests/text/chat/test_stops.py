"""In a chat, stop strings cut the text, and neither the reasoning nor a call."""

import pytest

from baton.core.request import Output, PromptReport, Request
from baton.engine.choice import Choice, TextOptions
from baton.http.frames import Resumed
from baton.text.chat.built_in import THINK, TOOL_FORMATS
from baton.text.chat.events import Arguments, Reasoning, Text
from baton.text.chat.parser import AnswerLayout

pytestmark = pytest.mark.fast

PLAIN, OPENED = AnswerLayout(THINK), AnswerLayout(THINK, is_reasoning=True)
ARGUMENTS = '{"a": "b."}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'


def with_tools(name, is_reasoning=False):
    return AnswerLayout(THINK, is_reasoning, tool_format=TOOL_FORMATS[name][0], schemas={"f": {}})


def answer(tokenizer, text, stops, layout, resumed_after=0, min_new_tokens=0):
    [tokens] = tokenizer.encode([text], add_special_tokens=False)
    earlier = tokens[:resumed_after]
    request = Request(
        id="r", prompt=[1], max_new_tokens=len(tokens), min_new_tokens=min_new_tokens, earlier_output=earlier
    )
    choice = Choice(0, request, TextOptions(tuple(stops), answer_layout=layout), tokenizer)
    choice.delivered = Resumed(earlier, len(earlier), 0, 0) if earlier else None
    events = []
    for place in range(max(len(earlier) - 1, 0), len(tokens)):
        finish = "length" if place == len(tokens) - 1 else None
        for output in choice.with_replay(Output("r", tokens[place], None, finish, PromptReport(), 0)):
            choice.push(output)
            events += choice.events
            if choice.finish:
                return tuple(
                    "".join(each.text for each in events if type(each) is kind) for kind in (Reasoning, Text, Arguments)
                )
    raise AssertionError("the answer has not ended")


@pytest.mark.parametrize(
    ("layout", "stops", "written", "kept"),
    [
        (PLAIN, [".", "\n", "think"], "\n<think>\nOne. Two.\n</think>\n\nThree. Four", ("One. Two.", "Three", "")),
        (OPENED, ["\n\n"], "One\n\nTwo</think>\n\nThree\n\nFour", ("One\n\nTwo", "Three", "")),
        (OPENED, ["."], "One. And no end <", ("One. And no end <", "", "")),
        (OPENED, ["</think>"], "One.</think>Two", ("One.", "", "")),
        (PLAIN, ["\n"], "\nOne", ("", "", "")),
        (PLAIN, ["in"], "<thing>", ("", "<th", "")),
        (PLAIN, ["."], "One <think>Two.</think>", ("", "One <think>Two", "")),
        (
            with_tools("hermes"),
            [".", "tool", "\n", "ex"],
            f"One <tool_call>\n{CALL}\n</tool_call>",
            ("", "One", ARGUMENTS),
        ),
        (with_tools("hermes"), ["."], f"One. <tool_call>\n{CALL}\n</tool_call>", ("", "One", "")),
        (with_tools("hermes"), ["tool"], "One <tool", ("", "One <", "")),
        (with_tools("llama3", True), ["."], f"One.</think>\n\n{CALL}", ("One.", "", ARGUMENTS)),
        (with_tools("llama3"), ["."], "One {b.}", ("", "One {b", "")),
        (with_tools("mistral"), [".", "]"], f"[TOOL_CALLS] [{CALL}]", ("", "", ARGUMENTS)),
    ],
)
def test_what_is_cut_wherever_the_answer_is_resumed(tokenizer, layout, stops, written, kept):
    assert {answer(tokenizer, written, stops, layout, resumed_after) for resumed_after in range(30)} == {kept}


def test_min_tokens_spares_text_that_was_held_back(tokenizer):
    assert answer(tokenizer, "\nOne two\nthree", ["\n"], PLAIN, min_new_tokens=2) == ("", "\nOne two", "")
