"""Mends a conversation so that a model's template renders all of it.

Each change is local, so the earlier turns of a growing conversation keep their tokens, and the prefix cache hits.
Messages are in the form that templates take. One with images lists their sources under `IMAGES`.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import count, groupby, takewhile
from typing import Any, Literal

from baton.text.chat.formats import ReasoningFormat, ToolFormat

Json = dict[str, Any]

IMAGES = "images"
CALL_ID_CHARS = 9  # Mistral's templates take no other length
_FILLER_ANSWER = "OK."


@dataclass(frozen=True)
class TemplateTraits:
    """What a template renders faithfully. The defaults are those of a template that needs no help."""

    shows_tools: bool = True
    arguments: Literal["object", "text"] | None = "object"  # the form that it takes them in; None: it shows no calls
    empty_content: str | None = ""  # of a message that has only calls
    takes_text_with_calls: bool = True
    misplaces_text_with_calls: bool = False  # Gemma 4's writes it after the results, and then ends the turn
    takes_text_and_reasoning_with_calls: bool = True
    takes_malformed_arguments: bool = True
    takes_parallel_calls: bool = True
    shows_results: bool = True
    shows_orphan_results: bool = True
    shows_reasoning: bool = True
    shows_system: bool = True
    shows_system_after_answer: bool = True  # Mistral's older ones put it in the last message, if that is a user's
    shows_late_system: bool = True  # in its place
    takes_any_order: bool = True  # of users' and assistants' turns
    takes_no_user: bool = True
    takes_empty_answer: bool = True

    @property
    def plain(self) -> "TemplateTraits":
        """What any template can do: alternate between a user's text and an assistant's."""
        return replace(
            self,
            shows_tools=False,
            arguments=None,
            shows_results=False,
            shows_late_system=False,
            takes_any_order=False,
            takes_no_user=False,
            takes_empty_answer=False,
        )


@dataclass
class _Exchange:
    """A message, and the results of its calls by the call's index."""

    message: Json
    results: dict[int, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class HistoryMender:
    traits: TemplateTraits
    tool_format: ToolFormat
    inline_reasoning: ReasoningFormat | None  # if the model keeps its reasoning, but its template has no field for it
    trust: Callable[[str], str]  # lets the markers that are written here become control tokens

    def mend(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        call_numbers = count()
        mended = [each for exchange in _exchanges(messages) for each in self._messages(exchange, call_numbers)]
        mended = self._place_system_messages(self._results_as_text(mended), tools)
        if not self.traits.takes_no_user and all(message["role"] != "user" for message in mended):
            mended.insert(sum(1 for _ in _leading_system(mended)), {"role": "user", "content": ""})
        return mended if self.traits.takes_any_order else _alternating(mended)

    def _messages(self, exchange: _Exchange, call_numbers: Iterator[int]) -> Iterator[Json]:
        message, traits = dict(exchange.message), self.traits
        if self.inline_reasoning and (reasoning := message.get("reasoning_content")):
            opener, closer = map(self.trust, (self.inline_reasoning.opener, self.inline_reasoning.closer))
            message["content"] = f"{opener}{reasoning}{closer}{message['content']}"
        if not (calls := message.pop("tool_calls", None)):
            if message["role"] == "assistant" and not message["content"] and not traits.takes_empty_answer:
                message["content"] = _FILLER_ANSWER
            is_hidden = message["role"] == "tool" and not traits.shows_orphan_results
            yield self._result_as_text([message]) if is_hidden else message
            return
        calls = [self._call(call, next(call_numbers)) for call in calls]
        results = {
            index: each | {"tool_call_id": calls[index]["id"]} for index, each in sorted(exchange.results.items())
        }
        if traits.arguments is None or (message["content"] and not traits.takes_text_with_calls):
            written = [(call["function"]["name"], _as_object(call["function"]["arguments"])) for call in calls]
            text = f"{message['content']}\n{self.tool_format.write(written, self.trust)}"
            yield message | {"content": text.lstrip()}
            if results and not traits.shows_orphan_results:
                yield self._result_as_text(list(results.values()))
            else:
                yield from results.values()
            return
        calls = [call | {"function": self._function(call["function"])} for call in calls]
        has_clash = "thinking" in message and not traits.takes_text_and_reasoning_with_calls
        if message["content"] and (has_clash or traits.misplaces_text_with_calls):
            reasoning = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
            message |= {"content": "", "thinking": reasoning, "reasoning_content": reasoning}
        message["content"] = message["content"] or traits.empty_content
        if traits.takes_parallel_calls:
            yield from (message | {"tool_calls": calls}, *results.values())
            return
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": traits.empty_content} if index else message) | {
                "tool_calls": [call]
            }
            if index in results:
                yield results[index]

    def _call(self, call: Json, number: int) -> Json:
        given, form = call["id"] or f"call{number:05}", self.tool_format.call_id
        is_short = re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_CHARS}}}", given)
        short = given if is_short or not form else blake2b(given.encode()).hexdigest()[:CALL_ID_CHARS]
        return call | {"id": (form or "{hash}").format(hash=short, name=call["function"]["name"], index=number)}

    def _function(self, function: Json) -> Json:
        arguments = function["arguments"]
        if not isinstance(arguments, dict) and not self.traits.takes_malformed_arguments:
            arguments = _as_object(arguments)
        if self.traits.arguments == "text" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _results_as_text(self, messages: list[Json]) -> list[Json]:
        if self.traits.shows_results:
            return messages
        groups = groupby(messages, lambda message: message["role"] == "tool")
        return [
            each for is_tool, group in groups for each in ([self._result_as_text(list(group))] if is_tool else group)
        ]

    def _result_as_text(self, results: list[Json]) -> Json:
        tagged = [each | {"content": self._element("tool_response", each["content"])} for each in results]
        return _joined("user", tagged, "\n")

    def _place_system_messages(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """A late one becomes a user's turn. Moving it to the top would change every token after it."""
        leading = list(_leading_system(messages))
        rest = messages[len(leading) :]
        if not self.traits.shows_late_system:
            leading = [_joined("system", leading)] if len(leading) > 1 else leading
            rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
        if tools and not self.traits.shows_tools:
            leading[:1] = [_joined("system", [*leading[:1], {"content": self._describe(tools)}])]
        ends_with_user = bool(rest) and rest[-1]["role"] == "user"
        if leading and not (self.traits.shows_system if ends_with_user else self.traits.shows_system_after_answer):
            has_user = bool(rest) and rest[0]["role"] == "user"
            return [_joined("user", leading + rest[:has_user]), *rest[has_user:]]
        return leading + rest

    def _describe(self, tools: list[Json]) -> str:
        """The example calls a real tool, since a small model copies any placeholder."""
        listing = self._element("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        example = self.tool_format.write([(tools[0]["function"]["name"], {})], self.trust)
        return f"You can call these functions:\n{listing}\nWrite each call like this, with its arguments:\n{example}"

    def _element(self, name: str, content: str) -> str:
        return f"{self.trust(f'<{name}>')}\n{content}\n{self.trust(f'</{name}>')}"


def _exchanges(messages: list[Json]) -> list[_Exchange]:
    """Puts each result with its call, since most templates pair them by position and show no ids.

    A result with an unknown id answers the first open call just before it. If there is none, it stands alone.
    """
    exchanges: list[_Exchange] = []
    open_calls = defaultdict[str | None, deque[tuple[_Exchange, int]]](deque)
    unanswered: dict[int, None] = {}  # of the latest exchange, in order
    for message in messages:
        if message["role"] == "tool":
            waiting = open_calls[message.get("tool_call_id")]
            while waiting and waiting[0][1] in waiting[0][0].results:
                waiting.popleft()
            if waiting or unanswered:
                exchange, index = waiting.popleft() if waiting else (exchanges[-1], next(iter(unanswered)))
                exchange.results[index] = message
                if exchange is exchanges[-1]:
                    del unanswered[index]
                continue
        exchanges.append(exchange := _Exchange(message))
        ids = [call["id"] for call in message.get("tool_calls", ())]
        unanswered = dict.fromkeys(range(len(ids)))
        for call_id in ids:  # some clients use the same ids in every turn
            open_calls[call_id].clear()
        for index, call_id in enumerate(ids):
            open_calls[call_id].append((exchange, index))
    return exchanges


def _alternating(messages: list[Json]) -> list[Json]:
    """Users and assistants take turns. As in Mistral's templates, calls and their results take no turn."""
    groups: list[list[Json]] = []
    latest_turn = None
    for message in messages:
        role, previous = message["role"], groups[-1][-1] if groups else {}
        if role in ("user", "assistant") and previous.get("role") == role and "tool_calls" not in previous:
            groups[-1].append(message)
        else:
            if role == "assistant" and latest_turn != "user":
                groups.append([{"role": "user", "content": ""}])
            elif role == "user" and latest_turn == "user":
                groups.append([{"role": "assistant", "content": _FILLER_ANSWER}])
            groups.append([message])
        if role in ("user", "assistant"):
            latest_turn = "user" if "tool_calls" in message else role
    return [group[0] if len(group) == 1 else group[-1] | _joined(group[0]["role"], group) for group in groups]


def _joined(role: str, messages: list[Json], separator: str = "\n\n") -> Json:
    images = [source for message in messages for source in message.get(IMAGES, ())]
    content = separator.join(filter(None, (message["content"] for message in messages)))
    return {"role": role, "content": content, **({IMAGES: images} if images else {})}


def _leading_system(messages: list[Json]) -> Iterator[Json]:
    return takewhile(lambda message: message["role"] == "system", messages)


def _as_object(arguments: Any) -> Json:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
