"""Chat with a running deployment."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from baton.cli.flags import add_client_flags, read_client_tls
from baton.errors import RequestError, SetupError
from baton.http.client import Client

EXAMPLE = 'baton chat "Why is the sky blue?"'
# A model can be talked into writing escape sequences, and a terminal would obey them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="?", help="ask this and exit (default: a message for each line of input)")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a router or worker (default: %(default)s)")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy (default: the model's)")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="most tokens in an answer")
    add_client_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    client = Client(arguments.url, arguments.api_key, read_client_tls(arguments))
    options = {
        "model": client.model_name(),
        "temperature": arguments.temperature,
        "max_tokens": arguments.max_tokens,
    }
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    is_interactive = arguments.message is None and sys.stdin.isatty()
    for question in _questions(is_interactive) if arguments.message is None else [arguments.message]:
        asked = [*messages, {"role": "user", "content": question}]
        answer = ""
        try:
            for chunk in client.stream("/v1/chat/completions", {**options, "messages": asked}):
                text = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                answer += text
                print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)
        except RequestError as error:
            if not is_interactive:
                raise SetupError(error.message) from None
            print(f"error: {error.message}", file=sys.stderr)
            continue
        except KeyboardInterrupt:  # stops the answer, not the chat
            if not is_interactive:
                raise
        print()
        messages = [*asked, {"role": "assistant", "content": answer}]


def _questions(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        print("Ctrl-C stops an answer, Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if question := input("> " if is_interactive else "").strip():
                yield question
