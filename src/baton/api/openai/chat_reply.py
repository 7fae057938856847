"""`/v1/chat/completions`: the reply."""

from collections.abc import Callable
from hashlib import blake2b

from baton.api.call import Call
from baton.api.openai.common import OpenAIBody, OpenAIReply
from baton.api.reply import Json
from baton.engine.choice import Choice
from baton.text.parsers import ReasoningParser, ToolCall, ToolCallParser

_CALL_ID_CHARS = 9  # Mistral's templates take no other length


class MessageParser:
    """Sorts one choice's text into reasoning, content and tool calls."""

    def __init__(
        self, reasoning: ReasoningParser | None, tools: ToolCallParser | None, *, holds_reasoning: bool
    ) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._holds_reasoning = holds_reasoning
        self._held_reasoning = ""
        self.call_count = 0

    def push(self, text: str, *, is_last: bool) -> tuple[str, str, list[tuple[int, ToolCall]]]:
        reasoning, calls = "", []
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, is_last=is_last)
            reasoning, self._held_reasoning = self._held_reasoning + reasoning, ""
            if self._holds_reasoning and self._reasoning.is_reasoning and not is_last:
                reasoning, self._held_reasoning = "", reasoning
        if self._tools:
            text, found = self._tools.push(text, is_last=is_last)
            calls = list(enumerate(found, self.call_count))
            self.call_count += len(found)
        return reasoning, text, calls


class ChatReply(OpenAIReply):
    def __init__(
        self, body: OpenAIBody, call: Call, choices: list[Choice], make_parser: Callable[[], MessageParser]
    ) -> None:
        super().__init__(body, call, choices, "chat.completion.chunk" if body.stream else "chat.completion")
        self._call_id = call.id
        self._tokenizer = call.model.tokenizer
        self._parsers = [make_parser() for _ in choices]

    def events(self, choice: Choice, text: str) -> list[Json]:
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

    def whole(self) -> Json:
        return self._whole([self._whole_choice(choice) for choice in self.choices])

    def _whole_choice(self, choice: Choice) -> Json:
        reasoning, content, calls = self._parsers[choice.index].push(choice.text, is_last=True)
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": content or None, "tool_calls": [self._call(choice, *each) for each in calls]}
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
        if choice.request.logprobs is None:
            return None
        content = [
            {**self._entry(token, score.chosen), "top_logprobs": [self._entry(*other) for other in score.top]}
            for token, score in choice.scored_tokens(first_token)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        token_bytes = self._tokenizer.token_bytes(token)
        return {"token": token_bytes.decode(errors="replace"), "logprob": logprob, "bytes": list(token_bytes)}
