"""Rendering a chat is bounded, leaves the event loop free, and ends when its request does."""

import asyncio
import json
import sys
import traceback
from datetime import UTC, datetime

import pytest

from baton import limits
from baton.errors import RequestError
from baton.text.sandbox import RenderBudget
from baton.text.template import ChatTemplate
from tests.servers import wait_until
from tests.text.saved_tokenizers import Prompter, assistant, byte_level, tool, tool_call, user, write_folder

pytestmark = pytest.mark.fast

HELLO = [user("Hello")]
LOOPS = "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}done"
RECURSES = "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}"
CALLS = (
    "{{ tools }}{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}{% endfor %}"
)


def prompter(source, folder):
    return Prompter(
        write_folder(folder, {"tokenizer.json": byte_level(), "chat_template.jinja": source}), tool_call_parser="hermes"
    )


def calling(*arguments):
    return {"messages": [assistant("", tool_calls=list(map(tool_call, arguments)))]}


TOO_LARGE = {
    "calls": (lambda: calling(*["{}"] * (limits.MAX_TOOL_CALLS + 1)), f"{limits.MAX_TOOL_CALLS} tool calls"),
    "lists in arguments": (lambda: calling(json.dumps([[]] * 10**6)), "strings, lists and objects"),
    "deep arguments": (lambda: calling("[" * 10**5), "nested deeper"),
    "values over many calls": (lambda: calling(*[json.dumps([0] * 1000)] * 200), "JSON values"),
    "tokens in history": (
        lambda: {"messages": [assistant("<|endoftext|>" * limits.MAX_CHAT_VALUES * 2)]},
        "JSON values",
    ),
    "a tool": (lambda: {"messages": HELLO, "tools": [tool(a=[0.1] * limits.MAX_CHAT_VALUES)]}, "JSON values"),
    "long numbers": (lambda: {"messages": HELLO, "chat_template_kwargs": {"n": [10**4000] * 999}}, "JSON values"),
    "text": (lambda: {"messages": [user("a" * 2**20)] * 9}, f"{limits.MAX_TEXT_CHARS} characters"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_too_large_a_chat_is_refused_by_a_stated_limit(name, tmp_path):
    body, reason = TOO_LARGE[name]
    with pytest.raises(RequestError, match=reason):
        prompter(CALLS, tmp_path).ids(**body())


def test_a_chat_with_the_most_calls_is_rendered(tmp_path):
    assert prompter(CALLS, tmp_path).text(**calling(*['{"a":1}'] * limits.MAX_TOOL_CALLS)) == "None" + "{'a': 1}" * 4096


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'ab' * n * n }}",
        "{% for i in range(n) %}{{ text }}{% endfor %}",
        "{% macro f() %}{% for i in range(n) %}{{ text | upper }}{% endfor %}{% endmacro %}{{ f() | length }}",
        "{% set s = namespace(text='a') %}{% for i in range(n) %}{% set s.text = s.text ~ s.text %}{% endfor %}",
        "{{ messages | tojson(indent=n * n) }}",
        "{{ range(n) | list | tojson(indent=n) }}",
    ],
)
def test_a_callers_number_cannot_fill_the_memory(source, tmp_path):
    with pytest.raises(RequestError, match=f"prompt over the limit of {limits.MAX_TEXT_CHARS} characters"):
        prompter(source, tmp_path).ids(HELLO, chat_template_kwargs={"n": 99_999, "text": "a" * 10**5})


@pytest.mark.parametrize("source", [LOOPS, RECURSES])
def test_a_slow_template_is_stopped(source, tmp_path):
    template = ChatTemplate(prompter(source, tmp_path).tokenizer)
    with pytest.raises(RequestError, match=r"limit of 0\.05 s"):
        template.render(HELLO, {"n": 99_999}, datetime.now(UTC), RenderBudget(seconds=0.05))


def test_a_slow_chat_leaves_the_loop_and_ends_with_its_request(tmp_path):
    def is_rendering():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return any(frame.f_code.co_filename == "<template>" for stack in stacks for frame, _ in stack)

    async def leave_early():
        ours = prompter(LOOPS, tmp_path)
        slow = asyncio.create_task(ours.prompt(HELLO, chat_template_kwargs={"n": 99_999}))
        await asyncio.to_thread(wait_until, is_rendering)
        assert ours.tokenizer.decode(await ours.prompt(HELLO, chat_template_kwargs={"n": 200})) == "done"
        assert slow.cancel()

    asyncio.run(leave_early())
    wait_until(lambda: not is_rendering(), timeout_s=2)


def test_counting_tokens_in_slices_refuses_no_text_that_fits(tokenizer):
    text = "Hello there, what a day! " * 8000
    [tokens] = tokenizer.encode([text], add_special_tokens=False)
    assert not tokenizer.has_more_tokens([text], len(tokens))
    assert tokenizer.has_more_tokens([text], len(tokens) * 9 // 10)
