"""Turns a record that holds a request or a conversation into one with a prompt and an answer's length."""

from typing import Any

_CHARS_PER_TOKEN = 4  # of an answer, whose tokenizer is not known
_CONVERSATIONS = ("messages", "conversations", "conversation", "input")
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ASSISTANTS = ("assistant", "gpt", "chatgpt", "bard", "bing", "model")


def flattened(record: dict[str, Any]) -> dict[str, Any] | None:
    """None for a conversation with no question, of which ShareGPT has some."""
    if isinstance(body := record.get("body"), dict):  # a row of OpenAI's batch files
        if str(record.get("url")).endswith("embeddings"):
            raise ValueError("this asks for embeddings; give requests that generate text")
        record = record | body
        if isinstance(record.get("input"), str):
            record["prompt"] = record["input"]
    limit = next((record[name] for name in _LIMITS if record.get(name) is not None), None)
    key = next((name for name in _CONVERSATIONS if isinstance(record.get(name), list)), None)
    if key is None and not (body and limit):
        return record
    flat = {name: value for name, value in record.items() if name not in (*_LIMITS, "text", "output", key)}
    if key:
        prompt, answer = _exchange(record[key], is_first=key.startswith("conversation"))
        if not prompt:
            return None
        flat["prompt"] = prompt
        if answer and not limit:
            flat["recorded_answer_tokens"] = max(len(answer) // _CHARS_PER_TOKEN, 1)
    return flat | ({"max_tokens": limit} if limit else {})


def _exchange(messages: list[Any], *, is_first: bool) -> tuple[str, str]:
    """The prompt and the recorded answer. Of ShareGPT's, other benchmarks take the first exchange too."""
    if not all(isinstance(each, dict) for each in messages):
        raise ValueError("a message is not an object; give each a role and its content")
    turns = [(each.get("role", each.get("from")) in _ASSISTANTS, _text(each)) for each in messages]
    if is_first:
        asked = next((place for place, (is_answer, _) in enumerate(turns) if not is_answer), len(turns))
        answered = next((place for place in range(asked, len(turns)) if turns[place][0]), len(turns))
        turns = turns[asked : answered + 1]
    answer = turns.pop()[1] if turns and turns[-1][0] else ""
    return "\n\n".join(text for _, text in turns if text), answer


def _text(message: dict[str, Any]) -> str:
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content or "")
