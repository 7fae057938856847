"""The largest request that each limit allows, in several shapes, and a server to send them to."""

import base64
import gzip
import io
import json
import random
import re
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from baton import limits
from tests.checkpoints import write_tiny
from tests.features import CHAT, COMPLETE, GENERATE
from tests.servers import Server

CONTEXT_TOKENS, HIDDEN_SIZE, WIDE_HIDDEN_SIZE = 2**17, 64, 4096
ROOM = 64  # for the fields around the part that grows
MOST_BYTES, MOST_NODES = limits.MAX_BODY_BYTES - 1024, limits.MAX_JSON_NODES - ROOM
MOST_CHAT_VALUES = limits.MAX_CHAT_VALUES - ROOM
HI = {"role": "user", "content": "Hi"}
ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1}}
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


class Shape(NamedTuple):
    path: str
    largest: int
    make: Callable  # the body of a size, from a seeded generator
    refusal: str | None = None  # words of the 400 that it gets, once it has passed the limit that it tests
    earlier: Callable = lambda size: []  # the paths and bodies of the requests that lead up to it
    is_wide: bool = False  # only the wide model reaches its limit in a few seconds

    def requests(self, size):
        """Each one's path and bytes."""
        every = [*self.earlier(size), (self.path, self.make(size, random.Random(size)))]
        encode = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
        return [(path, body if isinstance(body, bytes) else encode(body).encode()) for path, body in every]


def send(server, requests):
    """The status and the bytes of the last reply, or of the first that is no 200."""
    for path, body in requests:
        headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
        with server.open(path, body, headers=headers) as reply:
            status, content = reply.status, reply.read()
        if status != 200:
            break
    return status, content


def words(chars, rng):
    line = " ".join(rng.choices(["the", "cat", "sat", "on", "a", "mat", "7", "Oslo,"], k=1000))
    return (line * (chars // len(line) + 1))[:chars]


def ids(count, rng):
    return rng.choices(range(100, 49000), k=count)


def chat(*messages, **fields):
    return {"messages": list(messages), "max_tokens": 1, **fields}


def with_variable(value):
    return chat(HI, chat_template_kwargs={"a": value})


def calls(count, arguments="{}"):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}


def complete(**fields):
    return {"prompt": "a", "max_tokens": 1, "ignore_eos": True, **fields}


def scored(prompts, tokens, rng, **fields):
    return {"input_ids": [ids(tokens, rng)] * prompts, "sampling_params": {"max_new_tokens": 0}, **fields}


def picture(width, height, mode, rng, padding_bytes=0):
    from PIL import Image

    Image.new(mode, (width, height), rng.randrange(256)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue().ljust(padding_bytes, b"\0")).decode()


def pictures(*sources):
    return {"text": "<image>" * len(sources), "image_data": list(sources), **ONE_TOKEN}


def properties(count):
    return {"type": "object", "properties": {f"{n:x}": {} for n in range(count)}}


def turn(tokens, **params):
    return {"input_ids": [7] * tokens, "session_params": {"id": "s", **params}, **ONE_TOKEN}


def session_with(*turns):
    return [(f"/{verb}_session", {"session_id": "s"}) for verb in ("close", "open")] + [(GENERATE, t) for t in turns]


TOO_LONG = "too many"
SHAPES = {
    "body: one string": Shape(COMPLETE, MOST_BYTES, lambda n, rng: complete(user="a" * n)),
    "body: escapes": Shape(COMPLETE, MOST_BYTES // 2, lambda n, rng: complete(user="\n" * n)),
    "body: gzip": Shape(COMPLETE, MOST_BYTES, lambda n, rng: gzip.compress(b'{"prompt":"a"' + b" " * n + b"}", 1)),
    "fields": Shape(
        CHAT, limits.MAX_BODY_FIELDS - ROOM, lambda n, rng: chat(HI, **{f"k{at}": "a" * 30000 for at in range(n)})
    ),
    "nodes: unknown keys": Shape(CHAT, MOST_NODES, lambda n, rng: chat(HI, metadata={f"k{at}": 0 for at in range(n)})),
    "nodes: empty lists": Shape(CHAT, MOST_NODES, lambda n, rng: with_variable([[]] * n), "JSON values"),
    "nodes: content parts": Shape(
        CHAT, MOST_NODES // 3, lambda n, rng: chat({"role": "user", "content": [{"type": "text"}] * n})
    ),
    "nodes: rids": Shape(GENERATE, MOST_NODES, lambda n, rng: {"text": "a", "rid": ["r"] * n}, "rid has"),
    "depth": Shape(
        CHAT, MOST_CHAT_VALUES // 124, lambda n, rng: with_variable([json.loads("[" * 124 + "]" * 124)] * n)
    ),
    "values: floats": Shape(
        CHAT, limits.MAX_OTHER_VALUES - ROOM, lambda n, rng: with_variable([0.125] * n), "JSON values"
    ),
    "values: rid": Shape(
        GENERATE, limits.MAX_JSON_VALUES - ROOM, lambda n, rng: {"text": "a", "rid": [0.5] * n}, "rid"
    ),
    "values: input_embeds": Shape(
        GENERATE,
        limits.MAX_JSON_VALUES // HIDDEN_SIZE // 64 - 1,
        lambda n, rng: {"input_embeds": [[[0.125] * HIDDEN_SIZE] * 64] * n, **ONE_TOKEN},
    ),
    "text: tokenize": Shape("/tokenize", limits.MAX_TEXT_CHARS, lambda n, rng: {"prompt": (" house" * n)[:n]}),
    "text: one word": Shape(COMPLETE, limits.MAX_TEXT_CHARS, lambda n, rng: complete(prompt="xq" * (n // 2)), TOO_LONG),
    "text: emoji": Shape(
        CHAT, MOST_BYTES // 4 - ROOM, lambda n, rng: chat({"role": "user", "content": "🦜" * n}), TOO_LONG
    ),
    "text: special tokens": Shape(
        CHAT, limits.MAX_TEXT_CHARS // 11, lambda n, rng: chat({"role": "user", "content": "<|im_end|>" * n}), TOO_LONG
    ),
    "ids: detokenize": Shape("/detokenize", limits.MAX_TOKEN_IDS, lambda n, rng: {"tokens": ids(n, rng)}),
    "ids: prompts": Shape(COMPLETE, limits.MAX_CHOICES, lambda n, rng: complete(prompt=[ids(2048, rng)] * n)),
    "choices: embeddings": Shape("/v1/embeddings", limits.MAX_CHOICES, lambda n, rng: {"input": ["a b"] * n}),
    "choices: tokens": Shape(
        COMPLETE, limits.MAX_CHOICE_TOKENS // 1024, lambda n, rng: complete(prompt=[ids(n, rng)] * 8, n=128)
    ),
    "choices: echo": Shape(
        COMPLETE, limits.MAX_ECHO_CHARS // 1024, lambda n, rng: complete(prompt=["=" * n] * 8, n=128, echo=True)
    ),
    "messages": Shape(CHAT, limits.MAX_MESSAGES, lambda n, rng: chat(*[HI | {"content": "a b c d"}] * n), TOO_LONG),
    "tool calls": Shape(CHAT, limits.MAX_TOOL_CALLS, lambda n, rng: chat(HI, calls(n)), TOO_LONG),
    "responses: items": Shape(
        "/v1/responses", limits.MAX_MESSAGES, lambda n, rng: {"input": [HI | {"content": "a b c d"}] * n}, TOO_LONG
    ),
    "anthropic: blocks": Shape(
        "/v1/messages",
        MOST_NODES // 7,
        lambda n, rng: chat(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}] * n}, max_tokens=1
        ),
        "messages is over the limit of 16384",
    ),
    "tools": Shape(
        CHAT,
        limits.MAX_TOOLS,
        lambda n, rng: chat(
            HI, tools=[{"function": {"name": f"f{at}", "parameters": properties(245)}} for at in range(n)]
        ),
        TOO_LONG,
    ),
    "stop strings": Shape(
        COMPLETE,
        limits.MAX_STOP_CHARS,
        lambda n, rng: complete(max_tokens=256, stop=[f"{words(n - 2, rng)}{at}" for at in range(64)]),
    ),
    "listed tokens": Shape(
        COMPLETE,
        limits.MAX_LISTED_TOKENS,
        lambda n, rng: complete(n=128, stop_token_ids=ids(n, rng), logit_bias=dict.fromkeys(ids(n, rng), 1)),
    ),
    "logprobs: answers": Shape(
        CHAT,
        limits.MAX_ANSWER_LOGPROBS // 129 // 128,
        lambda n, rng: chat(HI, n=128, max_tokens=n, ignore_eos=True, logprobs=True, top_logprobs=128),
    ),
    "logprobs: prompts": Shape(
        GENERATE,
        limits.MAX_PROMPT_LOGPROBS // 1025,
        lambda n, rng: scored(1, n, rng, return_logprob=True, logprob_start_len=0, token_ids_logprob=ids(1024, rng)),
    ),
    "hidden states: prompts": Shape(
        GENERATE,
        limits.MAX_HIDDEN_VALUES // WIDE_HIDDEN_SIZE // 16,
        lambda n, rng: {"input_ids": [[7] * 16] * n, "return_hidden_states": True, **ONE_TOKEN},
        is_wide=True,
    ),
    "hidden states: answers": Shape(
        GENERATE,
        limits.MAX_ANSWER_HIDDEN_VALUES // WIDE_HIDDEN_SIZE // 64,
        lambda n, rng: {
            "input_ids": [7],
            "sampling_params": {"n": 64, "max_new_tokens": n, "ignore_eos": True},
            "return_hidden_states": True,
        },
        is_wide=True,
    ),
    "hidden states: pooled": Shape(
        "/v1/embeddings",
        limits.MAX_POOLED_VALUES // WIDE_HIDDEN_SIZE,
        lambda n, rng: {"input": [rng.choices(range(256), k=n)], "pooling": "mean"},
        is_wide=True,
    ),
    "sessions: turns": Shape(
        GENERATE,
        limits.MAX_SESSION_TURNS,
        lambda n, rng: turn(1, replace=True),
        earlier=lambda n: session_with(*[turn(1)] * n),
    ),
    "sessions: tokens": Shape(
        GENERATE,
        limits.MAX_SESSION_TOKENS // 64,
        lambda n, rng: turn(1, drop_previous_output=True),
        earlier=lambda n: session_with(turn(n), *[turn(1)] * 64),
    ),
    "grammar: properties": Shape(
        COMPLETE, limits.MAX_GRAMMAR_CHARS // 11, lambda n, rng: complete(json_schema=properties(n)), "json_schema"
    ),
    "grammar: regex": Shape(COMPLETE, limits.MAX_GRAMMAR_CHARS, lambda n, rng: complete(regex=words(n, rng)), "regex"),
    "images: count": Shape(
        GENERATE, limits.MAX_IMAGES, lambda n, rng: pictures(*(picture(1024 + at, 1024, "RGB", rng) for at in range(n)))
    ),
    "images: bytes": Shape(GENERATE, limits.MAX_IMAGE_BYTES, lambda n, rng: pictures(picture(8, 8, "L", rng, n))),
    "images: pixels": Shape(
        GENERATE, limits.MAX_IMAGE_PIXELS // 8192, lambda n, rng: pictures(picture(8192, n, "RGBA", rng))
    ),
    "images: side": Shape(GENERATE, limits.MAX_IMAGE_SIDE_PIXELS, lambda n, rng: pictures(picture(n, 4096, "LA", rng))),
}


def write_model(folder):
    """A tiny model that reads images and tools, with a context long enough that no text is refused unread."""
    from tests.images.reference import write_idefics3

    config = json.loads((write_idefics3(folder) / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT_TOKENS
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_wide_model(folder):
    """Wide hidden states, and next to nothing to compute them with."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    sizes |= {"hidden_size": WIDE_HIDDEN_SIZE, "intermediate_size": 8, "max_position_embeddings": CONTEXT_TOKENS}
    return write_tiny("llama", folder, vocab_size=256, **sizes)


def launch(command, model, *flags):
    """With the product's timeouts, since no request may keep a worker from answering its health checks."""
    pool = f"--max-total-tokens={CONTEXT_TOKENS // 2}"
    return Server(command, "--model-path", model, "--backend=cpu", pool, *flags, patient=False)


class MemoryGrowth(threading.Thread):
    """Within its block, follows the peak memory of a server's processes, those for images and grammars included.

    The kernel refuses each more than `cap_bytes`, so a fault fails a request and not the machine.
    """

    def __init__(self, server, cap_bytes):
        super().__init__(daemon=True)
        self._root, self._has_ended = psutil.Process(server.process.pid), threading.Event()
        self._start_bytes, self._peak_bytes = {}, {}
        for process in self._processes():
            with suppress(psutil.Error, OSError, TypeError):  # it has just ended
                limit_bytes = _status_bytes(process, "VmData") + cap_bytes
                process.rlimit(resource.RLIMIT_DATA, (limit_bytes, resource.RLIM_INFINITY))
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
                self._start_bytes[process] = _status_bytes(process, "VmRSS")

    def most_bytes(self):
        """The most that one process has grown. All of a new process counts."""
        self._sample()
        return max(peak - self._start_bytes.get(process, 0) for process, peak in self._peak_bytes.copy().items())

    def run(self):
        while not self._has_ended.wait(0.05):  # an image's process is gone before its request ends
            self._sample()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self._has_ended.set()
        self.join()

    def _processes(self):
        return [self._root, *self._root.children(recursive=True)]

    def _sample(self):
        for process in self._processes():
            with suppress(OSError, TypeError):
                self._peak_bytes[process] = _status_bytes(process, "VmHWM")


def _status_bytes(process, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
