"""In a chat, stop strings cut the prose, and neither the reasoning nor an enforced call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.request import Output, PromptReport, Request
from baton.engine.choice import Choice, TextOptions
from baton.http.frames import Resumed
from baton.text.stop_scope import ChatLayout, StopScope
from baton.text.tool_formats import HERMES, LLAMA3, MISTRAL

pytestmark = pytest.mark.fast

PLAIN, OPENED = ChatLayout(False), ChatLayout(True)
CALL = '{"name": "f", "arguments": {"a": "b."}}'


def answer(tokenizer, text, stops, layout, resumed_after=0, min_new_tokens=0):
    [tokens] = tokenizer.encode([text], add_special_tokens=False)
    earlier = tokens[:resumed_after]
    request = Request(
        id="r", prompt=[1], max_new_tokens=len(tokens), min_new_tokens=min_new_tokens, earlier_output=earlier
    )
    choice = Choice(0, request, TextOptions(tuple(stops), chat_layout=layout), tokenizer)
    choice.delivered = Resumed(earlier, len(earlier), 0, 0) if earlier else None
    for place in range(max(len(earlier) - 1, 0), len(tokens)):
        finish = "length" if place == len(tokens) - 1 else None
        for output in choice.with_replay(Output("r", tokens[place], None, finish, PromptReport(), 0)):
            choice.push(output)
            if choice.finish:
                return choice.text
    raise AssertionError("the answer has not ended")


@pytest.mark.parametrize(
    ("layout", "stops", "kept", "cut"),
    [
        (PLAIN, [".", "\n", "think"], "\n<think>\nOne. Two.\n</think>\n\nThree", ". Four"),
        (OPENED, ["\n\n"], "One\n\nTwo</think>\n\nThree", "\n\nFour"),
        (OPENED, ["."], "One. And no end <", ""),
        (OPENED, ["</think>"], "One.", "</think>Two"),
        (PLAIN, ["\n"], "", "\nOne"),
        (PLAIN, ["in"], "<th", "ing>"),
        (PLAIN, ["."], "One <think>Two", ".</think>"),
        (ChatLayout(False, HERMES), [".", "tool", "\n"], f"One <tool_call>\n{CALL}\n</tool_call>", ""),
        (ChatLayout(False, HERMES), ["."], "One", f". <tool_call>\n{CALL}\n</tool_call>"),
        (ChatLayout(False, HERMES), ["tool"], "One <", "tool"),
        (ChatLayout(True, LLAMA3), ["."], f"One.</think>\n\n{CALL}", ""),
        (ChatLayout(False, LLAMA3), ["."], "One {b", ".}"),
        (ChatLayout(False, MISTRAL), [".", "]"], f"[TOOL_CALLS] [{CALL}]", ""),
    ],
)
def test_what_is_cut_wherever_the_answer_is_resumed(tokenizer, layout, stops, kept, cut):
    assert {answer(tokenizer, kept + cut, stops, layout, resumed_after) for resumed_after in range(30)} == {kept}


def test_min_tokens_spares_text_that_was_held_back(tokenizer):
    assert answer(tokenizer, "\nOne two\nthree", ["\n"], PLAIN, min_new_tokens=2) == "\nOne two"


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<|python_tag|>", *"<{/ \na"]), max_size=10).map("".join),
    st.sampled_from([PLAIN, OPENED, ChatLayout(False, LLAMA3), ChatLayout(True, LLAMA3)]),
)
def test_all_text_is_passed_on_and_alike_however_it_is_cut(text, layout):
    def marked(pieces):
        scope = StopScope(layout, stops_at_end_of_reasoning=False)
        pushes = [*((piece, False) for piece in pieces), ("", True)]
        passed = [each for piece, is_last in pushes for each in scope.push(piece, is_last=is_last)]
        return [(character, may_stop) for piece, may_stop in passed for character in piece]

    assert marked(text) == marked([text])
    assert "".join(character for character, _ in marked(text)) == text
