"""All that Baton knows of how one model chats, worked out once from its template, tokenizer and flags."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from baton.errors import RequestError
from baton.runtime.logs import RateLimitedLog
from baton.text.chat import built_in, response_template
from baton.text.chat.formats import HOLE, ReasoningFormat, ToolFormat
from baton.text.chat.history import IMAGES, HistoryMender, Json, TemplateTraits
from baton.text.chat.probe import TemplateProbe
from baton.text.control_tokens import RenderedPrompt
from baton.text.sandbox import OverBudget, RenderBudget
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_log = RateLimitedLog(logger)

Format = TypeVar("Format")

_HERMES_IN_ANY_ORDER = re.compile(r"""<tool_call>\s*\{\s*["'](name|arguments|id)["']""")


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        stop_token_ids: Iterable[int] = (),
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        *,
        reads_images: bool = False,
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._reads_images = reads_images
        self.probe = TemplateProbe(template, reads_images=reads_images)
        self.traits = self._traits_without_tools = self.probe.traits()
        if template.has_tool_template:
            self._traits_without_tools = TemplateProbe(template, reads_images=reads_images, with_tools=False).traits()
        known = self._find_reasoning_format(reasoning_parser)
        self.is_reasoner = known is not None
        self.reasoning = known or built_in.THINK  # any model's leading <think> block is split off
        found = self._find_tool_format(tool_call_parser)
        self.reads_calls = found is not None
        stops = filter(None, map(tokenizer.backend.id_to_token, stop_token_ids))
        self.tool_format = (found or built_in.HERMES).without(stops)
        self.reasoning_tokens = self._tokens_in(self.reasoning.markup)
        self.tool_tokens = self._tokens_in(self.tool_format.markup)

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        now: datetime,
        budget: RenderBudget,
        *,
        continue_last: bool,
    ) -> tuple[RenderedPrompt, list[str]]:
        """The prompt, and its images' sources in order. A chat that the template fails on is simplified in steps."""

        def attempt(traits: TemplateTraits, tools: list[Json]) -> tuple[RenderedPrompt, list[str]]:
            is_inline = self.reasoning == built_in.MISTRAL_THINK and not traits.shows_reasoning
            trust = self._template.control_tokens.trust
            mender = HistoryMender(traits, self.tool_format, self.reasoning if is_inline else None, trust)
            mended = mender.mend(messages, tools)
            shown = [{key: value for key, value in each.items() if key != IMAGES} for each in mended]
            given = {"tools": tools if tools and traits.shows_tools else None, **variables}
            prompt = self._template.render(
                shown, given, now, budget, continue_last=continue_last, reads_images=self._reads_images
            )
            return prompt, [source for message in mended for source in message.get(IMAGES, ())]

        traits = self.traits if tools else self._traits_without_tools
        try:
            return attempt(traits, tools)
        except OverBudget:
            raise
        except RequestError as error:
            refusal = error
        simpler = [(traits, _with_text_defaults(tools)), (replace(traits, shows_tools=False), tools)] if tools else []
        for each in (*simpler, (traits.plain, tools)):
            with suppress(RequestError):
                rendered = attempt(*each)
                _log.warning("a chat was simplified for its template: %r", refusal.message)
                return rendered
        raise refusal

    def _find_reasoning_format(self, name: str | None) -> ReasoningFormat | None:
        if name:
            return built_in.REASONING_FORMATS[name]
        source, formats = self._template.source, built_in.REASONING_FORMATS.values()
        shown = next((each for each in formats if each.opener.strip() in source), None)
        declared = self._declared(response_template.reasoning_format_of)
        if declared and (shown is None or declared.opener.strip() != shown.opener.strip()):
            return declared
        return shown or (built_in.THINK if built_in.THINK.closer in source else None)

    def _find_tool_format(self, name: str | None) -> ToolFormat | None:
        """None if the template writes calls in a format that Baton cannot read."""
        named = (
            built_in.TOOL_FORMATS[name]
            if name
            else [each for family in built_in.TOOL_FORMATS.values() for each in family]
        )
        formats = list(dict.fromkeys(named))
        if written := next((each for each in formats if self.probe.is_written_in(each, self.reasoning)), None):
            return written
        if name:
            return formats[-1] if self._tokenizer.token_id("[ARGS]") is not None else formats[0]
        if declared := self._declared(response_template.tool_format_of):
            if (call := self.probe.written_call) is None:
                return declared
            for each in (declared, response_template.with_written_tail(declared, call)):
                if self.probe.is_written_in(each, self.reasoning):
                    return each
        if self.probe.written_call is not None:
            return built_in.HERMES if _HERMES_IN_ANY_ORDER.search(self.probe.written_call) else None
        # The template shows no calls, but its instructions or the vocabulary may have the model's markers.
        for each in formats:
            if any(trigger in self._template.source for trigger in each.triggers):
                return each
        has_lfm2_tokens = self._tokenizer.token_id(built_in.LFM2.triggers[0]) is not None
        return built_in.LFM2 if has_lfm2_tokens else built_in.HERMES

    def _declared(self, convert: Callable[[dict[str, Any]], Format | None]) -> Format | None:
        if declared := self._tokenizer.files.settings.get("response_template"):
            try:
                return convert(declared)
            except response_template.UNREADABLE as error:
                logger.warning("part of the tokenizer's response_template cannot be used: %r", error)
        return None

    def _tokens_in(self, markup: Iterable[str]) -> frozenset[int]:
        """The special tokens that must stay in an answer's text for the parser."""
        texts = [HOLE.sub(" ", each) for each in markup]
        tokens = (token for each in self._tokenizer.encode(texts, add_special_tokens=False) for token in each)
        return self._tokenizer.special_token_ids.intersection(tokens)


def _with_text_defaults(value: Any) -> Any:
    """gpt-oss's template joins a schema's `default` to a string."""
    if isinstance(value, list):
        return [_with_text_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: json.dumps(item) if key == "default" and not isinstance(item, str | dict) else _with_text_defaults(item)
        for key, item in value.items()
    }
