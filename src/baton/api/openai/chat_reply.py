"""`/v1/chat/completions`: the reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

from baton.api.call import CallContext
from baton.api.lazy_json import LazyList
from baton.api.openai.common import OpenAIBody, OpenAIReply
from baton.api.reply import Json
from baton.engine.choice import Choice
from baton.text.parsers import ReasoningParser, ToolCall, ToolCallParser

_CALL_ID_CHARS = 9  # Mistral's templates take no other length


class MessageParser:
    """Splits one choice's text into reasoning, content and tool calls."""

    def __init__(
        self, reasoning: ReasoningParser | None, tools: ToolCallParser | None, *, holds_reasoning: bool
    ) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._holds_reasoning = holds_reasoning
        self._held_reasoning: list[str] = []
        self.call_count = 0

    def push(self, text: str, *, is_last: bool) -> tuple[str, str, list[tuple[int, ToolCall]]]:
        reasoning, calls = "", []
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, is_last=is_last)
            self._held_reasoning.append(reasoning)
            if self._holds_reasoning and self._reasoning.is_reasoning and not is_last:
                reasoning = ""
            else:
                reasoning, self._held_reasoning = "".join(self._held_reasoning), []
        if self._tools:
            text, found = self._tools.push(text, is_last=is_last)
            calls = list(enumerate(found, self.call_count))
            self.call_count += len(found)
        return reasoning, text, calls


@dataclass
class _Message:
    """The pieces so far of a choice that is not streamed."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class ChatReply(OpenAIReply):
    def __init__(
        self, body: OpenAIBody, call: CallContext, choices: list[Choice], make_parser: Callable[[], MessageParser]
    ) -> None:
        super().__init__(body, call, choices, "chat.completion.chunk" if body.stream else "chat.completion")
        self._call_id = call.id
        self._tokenizer = call.model.tokenizer
        self._parsers = [make_parser() for _ in choices]
        self._messages = [_Message() for _ in choices]

    async def advance(self, choice: Choice, text: str) -> None:
        if not self.stream:
            reasoning, content, calls = self._parsers[choice.index].push(text, is_last=bool(choice.finish))
            message = self._messages[choice.index]
            message.reasoning.append(reasoning)
            message.content.append(content)
            message.calls += [self._call(choice, *each) for each in calls]

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        reasoning, content, calls = self._parsers[choice.index].push(text, is_last=bool(choice.finish))
        events = [self._delta(choice, {"role": "assistant", "content": ""})] if choice.outputs == 1 else []
        delta = {"reasoning_content": reasoning} if reasoning else {}
        if content or not reasoning:
            delta["content"] = content
        events.append(self._delta(choice, delta, logprobs=self._logprobs(choice, choice.first_new_token)))
        for index, call in calls:
            events.append(self._delta(choice, {"tool_calls": [{"index": index, **self._call(choice, index, call)}]}))
        if choice.finish:
            events.append(self._delta(choice, {}, finish=self._finish_reason(choice)))
        return events

    def lazy_whole(self) -> Json:
        return {**self._whole([]), "choices": self._for_each_choice(self._whole_choice)}

    def _whole_choice(self, choice: Choice) -> Json:
        parsed = self._messages[choice.index]
        content = "".join(parsed.content)
        message: Json = {"role": "assistant", "content": content}
        if reasoning := "".join(parsed.reasoning):
            message["reasoning_content"] = reasoning
        if parsed.calls:
            message |= {"content": content or None, "tool_calls": parsed.calls}
        logprobs, finish = self._logprobs(choice, 0), self._finish_reason(choice)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": finish}

    def _delta(self, choice: Choice, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        return self._chunk({"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})

    def _finish_reason(self, choice: Choice) -> str | None:
        return "tool_calls" if choice.finish == "stop" and self._parsers[choice.index].call_count else choice.finish

    def _call(self, choice: Choice, index: int, call: ToolCall) -> Json:
        call_id = blake2b(f"{self._call_id} {choice.index} {index}".encode()).hexdigest()[:_CALL_ID_CHARS]
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, choice: Choice, first_token: int) -> Json | None:
        if (options := choice.request.logprobs) is None:
            return None
        content = (
            {**self._entry(token, score.chosen), "top_logprobs": [self._entry(*other) for other in score.top]}
            for token, score in choice.scored_tokens(first_token)
        )
        return {"content": LazyList(content, options.logprobs_per_token), "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        token_bytes = self._tokenizer.token_bytes(token)
        return {"token": token_bytes.decode(errors="replace"), "logprob": logprob, "bytes": list(token_bytes)}
