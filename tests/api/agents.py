"""A tiny model for agents' requests, and one conversation in each dialect.

Its weights are random, so a regex or a schema with one valid value decides what it writes.
"""

import json
import re

import anthropic
import openai
import tokenizers

from tests.checkpoints import write_weights
from tests.features import CHAT
from tests.text.chat.templates import END, FAMILIES, prompter_for

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FLAGS = ("--served-model-name=tiny", "--threads=1", "--max-total-tokens=16384")
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
# Without <think> in its template, no grammar lets the model think. A random one would never stop.
TEMPLATE = "{{ '(brief)' if enable_thinking is false }}" + FAMILIES["hermes"].template.replace("think>", "aside>")
CONTEXT_TOKENS = 2048
OSLO = {"city": 'Oslo "é"\n', "days": 2}
THINKING = {"regex": r"<[t]hink>Hm, rain\.</[t]hink>It rains\."}


def write_model(folder):
    prompter_for(TEMPLATE, folder, has_special_markers=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|turn|>", *FIM_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    end = tokenizer.token_to_id(END)
    return write_weights("llama", folder, vocab_size=tokenizer.get_vocab_size(), eos_token_id=end)


def only(value):
    """The schema of objects that equal this one."""
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def openai_client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


def in_each_dialect(schema, *, with_history=True, is_required=False):
    """A body for each path, with one tool. The history has reasoning, text, two calls and a late system message."""
    tool, arguments = {"name": "weather", "description": "Now"}, json.dumps(OSLO)
    question, late = {"role": "user", "content": "Rain?"}, {"role": "system", "content": "Hurry."}
    chat = [
        {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
        | {"tool_calls": [{"id": each, "function": {"name": "weather", "arguments": arguments}} for each in "ab"]},
        *({"role": "tool", "tool_call_id": each, "content": f"Wet {each}"} for each in "ab"),
        {"role": "user", "content": "And?"},
    ]
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me see."}]},
        *({"type": "function_call", "call_id": each, "name": "weather", "arguments": arguments} for each in "ab"),
        *({"type": "function_call_output", "call_id": each, "output": f"Wet {each}"} for each in "ab"),
        {"role": "user", "content": [{"type": "input_text", "text": "And?"}]},
    ]
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "text", "text": "Let me see."}]
    blocks += [{"type": "tool_use", "id": each, "name": "weather", "input": OSLO} for each in "ab"]
    results = [{"type": "tool_result", "tool_use_id": each, "content": f"Wet {each}"} for each in "ab"]
    turns = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]},
    ]
    chat, items, turns = ([question, *each, late] if with_history else [question] for each in (chat, items, turns))
    one_call = {"tool_choice": "required", "parallel_tool_calls": False} if is_required else {}
    return {
        CHAT: {
            "messages": [{"role": "system", "content": "Be brief."}, *chat],
            "tools": [{"type": "function", "function": tool | {"parameters": schema}}],
            **one_call,
        },
        RESPONSES: {
            "instructions": "Be brief.",
            "input": items,
            "tools": [{"type": "function", "parameters": schema, **tool}],
            **one_call,
        },
        MESSAGES: {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": turns,
            "tools": [tool | {"input_schema": schema}],
            "max_tokens": CONTEXT_TOKENS,
            **({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}} if is_required else {}),
        },
    }


def read_events(lines):
    """The JSON events of a stream in any dialect. A named event must have its name as its type."""
    name = None
    for line in lines:
        if line.startswith(b"event: "):
            name = line.removeprefix(b"event: ").strip().decode()
        elif line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            assert event.get("type") == name
            yield event


def without_ids(events):
    """Also without times and cache counts, which tell of one run."""
    of_the_run = r'"(\w*id|created\w*|cache\w+tokens|input_tokens)": ("[^"]*"|\d+)'
    return re.sub(of_the_run, "", json.dumps(events))
