"""`/v1/chat/completions`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.api import limits
from baton.api.call import Call, Prompt, TokenLimit
from baton.api.openai.common import OpenAIBody, OpenAIReply, check_model
from baton.api.params import TopCount
from baton.api.reply import Json
from baton.core.step import LogprobOptions
from baton.engine.choice import Choice
from baton.errors import RequestError


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> Json:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None


async def prepare(body: ChatBody, call: Call) -> "ChatReply":
    check_model(body.model, call)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
    text = call.model.template.render([message.for_template() for message in body.messages])
    [tokens] = await call.tokenize([text], "messages", add_special_tokens=False)  # the template has added them
    default_limit = call.model.checkpoint.generation_defaults.get("max_new_tokens")
    limit = TokenLimit(*body.token_limit(), None if default_limit is None else int(default_limit))
    logprobs = LogprobOptions(body.top_logprobs or 0) if body.logprobs else None
    return ChatReply(body, call, call.choices([Prompt(tokens, "messages", body, limit, logprobs)]))


class ChatReply(OpenAIReply):
    def __init__(self, body: ChatBody, call: Call, choices: list[Choice]) -> None:
        super().__init__(body, call, choices, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._tokenizer = call.model.tokenizer

    def events(self, choice: Choice, text: str) -> list[Json]:
        latest = max(len(choice.tokens) - 1, 0)
        deltas: list[tuple[Json, Json | None, str | None]] = []
        if latest == 0:
            deltas.append(({"role": "assistant", "content": ""}, None, None))
        deltas.append(({"content": text}, self._logprobs(choice, latest), None))
        if choice.finish:
            deltas.append(({}, None, choice.finish))
        return [
            self._chunk({"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})
            for delta, logprobs, finish in deltas
        ]

    def whole(self) -> Json:
        return self._whole(
            [
                {
                    "index": choice.index,
                    "message": {"role": "assistant", "content": choice.text},
                    "logprobs": self._logprobs(choice, 0),
                    "finish_reason": choice.finish,
                }
                for choice in self.choices
            ]
        )

    def _logprobs(self, choice: Choice, first_token: int) -> Json | None:
        if choice.request.logprobs is None:
            return None
        content = [
            {**self._entry(token, score.chosen), "top_logprobs": [self._entry(*other) for other in score.top]}
            for token, score in zip(choice.tokens[first_token:], choice.logprobs[first_token:], strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        token_bytes = self._tokenizer.token_bytes(token)
        return {"token": token_bytes.decode(errors="replace"), "logprob": logprob, "bytes": list(token_bytes)}
