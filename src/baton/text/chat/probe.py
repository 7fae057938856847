"""Learns what a chat template can do by rendering small conversations with it."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, Literal

from baton.errors import RequestError
from baton.text.chat.events import Arguments, BlockEnd, CallStart
from baton.text.chat.formats import ReasoningFormat, ToolFormat
from baton.text.chat.history import Json, TemplateTraits
from baton.text.chat.parser import AnswerLayout, AnswerParser
from baton.text.sandbox import RenderBudget
from baton.text.template import ChatTemplate

_NOW = datetime(2025, 1, 1)
_SECONDS = 0.2  # for each rendering, so that a slow template cannot delay a start for long
_MARK = re.compile(r"mark[a-z]\d")  # each must reach the prompt, in order
_NAME = "probed_tool"
_ARGUMENTS = {"city": "markv0", "days": 2}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "a"}, "days": {"type": "integer", "description": "b"}},
    "required": ["city"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "markt0", "parameters": _SCHEMA}}]


def _message(role: str, number: int = 0) -> Json:
    return {"role": role, "content": f"mark{role[0]}{number}"}


_USER, _LATER_USER, _ANSWER, _SYSTEM = _message("user"), _message("user", 1), _message("assistant"), _message("system")
_RESULT = {"role": "tool", "content": "markr0", "tool_call_id": "probecall"}
_ORPHAN = _RESULT | {"tool_call_id": "unknown"}


class TemplateProbe:
    def __init__(self, template: ChatTemplate, *, reads_images: bool, with_tools: bool = True) -> None:
        self._template = template
        self._reads_images = reads_images
        self._tools = _TOOLS if with_tools else None

    def traits(self) -> TemplateTraits:
        if not self._shows(_USER):  # it may need a caller's variables, so nothing can be learnt
            return TemplateTraits(shows_tools="tools" in self._template.variables)
        shows_tools = "markt0" in (self.render([_USER]) or "")
        form, empty_content = self._call_form or (None, "")
        call, with_text = self._call(), self._call() | {"content": "text"}
        marked = self.render([_USER, call | {"content": "markx0"}, _RESULT]) or ""
        reasoning = {"reasoning_content": "markw0", "thinking": "markw0"}
        second = self._call({"city": "markv1"})["tool_calls"][0] | {"id": "probemore"}
        before_result = call if form else _ANSWER
        shows_results = (shows_tools or bool(form)) and self._shows(_USER, before_result, _RESULT)
        orders = [(_USER, _LATER_USER), (_ANSWER, _USER), (_USER, _ANSWER, _message("assistant", 1), _LATER_USER)]
        if shows_results:
            orders.append((_USER, before_result, _RESULT, _LATER_USER))
        return TemplateTraits(
            shows_tools=shows_tools,
            arguments=form,
            empty_content=empty_content,
            takes_text_with_calls=self._shows(_USER, with_text),
            misplaces_text_with_calls=0 <= marked.find(_RESULT["content"]) < marked.find("markx0"),
            takes_text_and_reasoning_with_calls=self.render([_USER, with_text | reasoning]) is not None,
            takes_malformed_arguments=self._shows(_USER, self._call("markv0")),
            takes_parallel_calls=self._shows(_USER, call | {"tool_calls": [*call["tool_calls"], second]}),
            shows_results=shows_results,
            shows_orphan_results=self._shows(_USER, _ANSWER, _ORPHAN) and self._shows(_USER, _ORPHAN),
            shows_reasoning="markw0" in (self.render([_USER, _ANSWER | reasoning], add_generation_prompt=False) or ""),
            shows_system=self._shows(_SYSTEM, _USER),
            shows_system_after_answer=self._shows(_SYSTEM, _USER, _ANSWER),
            shows_late_system=self._shows(_SYSTEM, _message("system", 1), _USER, _ANSWER, _message("system", 2)),
            takes_any_order=all(self._shows(*messages) for messages in orders),
            takes_no_user=self._shows(_SYSTEM),
            takes_empty_answer=self._shows(_USER, {"role": "assistant", "content": ""}, _LATER_USER),
        )

    @cached_property
    def written_call(self) -> str | None:
        """An answer with one call, as the template writes it. None if it shows no calls."""
        if self._call_form is None:
            return None
        text = self.render([_USER, self._call()], add_generation_prompt=False) or ""
        generation_prompt = (self.render([_USER]) or "").partition(_USER["content"])[2]
        return text.partition(_USER["content"])[2].removeprefix(generation_prompt)

    def is_written_in(self, tool_format: ToolFormat, reasoning: ReasoningFormat) -> bool:
        """Whether this format reads the template's call back."""
        parser = AnswerParser(AnswerLayout(reasoning, tool_format=tool_format, schemas={_NAME: _SCHEMA}))
        call = [CallStart(_NAME), Arguments(json.dumps(_ARGUMENTS)), BlockEnd()]
        events = parser.push(self.written_call or "", is_last=True)
        return any(events[start : start + len(call)] == call for start in range(len(events)))

    def render(self, messages: list[Json], **variables: Any) -> str | None:
        with suppress(RequestError):
            budget = RenderBudget(seconds=_SECONDS)
            return self._template.render(
                messages, {"tools": self._tools, **variables}, _NOW, budget, reads_images=self._reads_images
            ).text
        return None

    def takes(self, variables: Json) -> bool:
        return self.render([_USER], **variables) is not None

    @cached_property
    def _call_form(self) -> tuple[Literal["object", "text"], str | None] | None:
        """How the template takes a call's arguments, and the content of a message that has only calls."""
        forms: tuple[Literal["object", "text"], ...] = ("object", "text")
        for form, content in product(forms, ("", None)):
            text = self.render([_USER, _call_message(_ARGUMENTS, form, content)]) or ""
            answer = text.partition(_USER["content"])[2]
            is_python_repr = "'city': " in answer and '"city": ' not in answer
            if "markv0" in text and not is_python_repr:
                return form, content
        return None

    def _call(self, arguments: Json | str = _ARGUMENTS) -> Json:
        return _call_message(arguments, *(self._call_form or ("object", "")))

    def _shows(self, *messages: Json) -> bool:
        marks = _MARK.findall(json.dumps(messages))
        text = self.render(list(messages)) or ""
        return [mark for mark in dict.fromkeys(_MARK.findall(text)) if mark in marks] == marks


def _call_message(arguments: Json | str, form: str, content: str | None) -> Json:
    is_text = form == "text" and isinstance(arguments, dict)
    function = {"name": _NAME, "arguments": json.dumps(arguments) if is_text else arguments}
    call = {"id": "probecall", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
