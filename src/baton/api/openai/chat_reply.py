"""`/v1/chat/completions`: the reply."""

from baton.api.call import CallContext
from baton.api.chat.answer import Answer, Block
from baton.api.lazy_json import LazyList
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.common import OpenAIReply
from baton.api.reply import Json
from baton.engine.choice import Choice


class ChatReply(OpenAIReply):
    def __init__(self, body: ChatBody, call: CallContext, choices: list[Choice]) -> None:
        super().__init__(body, call, choices, "chat.completion.chunk" if body.stream else "chat.completion")
        self._tokenizer = call.model.tokenizer
        self._answers = [Answer(choice, call) for choice in choices]
        self._keys = {
            "text": "content",
            "reasoning": "content" if body.separate_reasoning is False else "reasoning_content",
        }
        self._holds_reasoning = body.stream_reasoning is False and body.separate_reasoning is not False

    async def advance(self, choice: Choice, text: str) -> None:
        self._answers[choice.index].advance()

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        answer, texts, calls = self._answers[choice.index], dict[str, str](), dict[int, Json]()
        for change, block, piece in answer.changes:
            if block.kind != "call":
                if block.kind == "reasoning" and self._holds_reasoning:
                    piece = block.text if change == "end" else ""
                if piece:
                    texts[self._keys[block.kind]] = texts.get(self._keys[block.kind], "") + piece
            elif change == "start":
                calls[block.call_index] = _call(block, "")
            elif piece:
                calls.setdefault(block.call_index, {"function": {"arguments": ""}})["function"]["arguments"] += piece
        delta: Json = texts or ({} if calls else {"content": ""})
        if calls:
            delta |= {"tool_calls": [{"index": index, **call} for index, call in calls.items()]}
        events = [self._delta(choice, {"role": "assistant", "content": ""})] if choice.outputs == 1 else []
        events.append(self._delta(choice, delta, logprobs=self._logprobs(choice, choice.first_new_token)))
        if choice.finish:
            events.append(self._delta(choice, {}, finish=answer.finish))
        return events

    def lazy_whole(self) -> Json:
        return {**self._whole([]), "choices": self._for_each_choice(self._whole_choice)}

    def _whole_choice(self, choice: Choice) -> Json:
        answer = self._answers[choice.index]
        message: Json = {"role": "assistant", "content": ""}
        for block in answer.blocks:
            if block.kind != "call":
                message[self._keys[block.kind]] = message.get(self._keys[block.kind], "") + block.text
        if calls := [_call(block, block.text) for block in answer.blocks if block.kind == "call" and block.is_complete]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        logprobs = self._logprobs(choice, 0)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish}

    def _delta(self, choice: Choice, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        return self._chunk({"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})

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


def _call(block: Block, arguments: str) -> Json:
    return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}
