"""The model's chat template, or that of --chat-template, run in a sandbox with transformers' helpers."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import xxhash
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from baton.errors import RequestError, SetupError
from baton.text import sandbox
from baton.text.control_tokens import HEAD_TAG, TOKEN_TAG, ControlTokens, RenderedPrompt, new_tag
from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_files import GivenTemplate

IMAGE_TAG = new_tag()  # stands for an image in a message's content
_END_TAG = new_tag()  # marks where the last message ends, wherever the template puts it
_TAGS = (TOKEN_TAG, HEAD_TAG, IMAGE_TAG, _END_TAG)
_REASON_CHARS = 1024  # a template's error may quote a whole message


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        environment = sandbox.BoundedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        given = tokenizer.files.given_template or GivenTemplate("")
        # A FastChat template writes no BOS: SGLang leaves that to the tokenizer, and joins text parts with nothing.
        self.start_tokens = tokenizer.frame(1).pieces[0] if given.is_fastchat else []
        self.part_separator = "" if given.is_fastchat else "\n"
        # An answer's text leaves out special tokens, so those must be matched by id.
        stops = {text: tokenizer.token_id(text) for text in given.stop_strings}
        self.stop_token_ids = tokenizer.special_token_ids.intersection(stops.values())
        self.stop_strings = tuple(text for text, token in stops.items() if token not in self.stop_token_ids)
        try:
            sources = tokenizer.files.chat_templates()
            trees = {name: environment.parse(source) for name, source in sources.items()}
            self.source = "".join(sources.values())
            self.has_tool_template = "tool_use" in sources
            self.digest = xxhash.xxh3_64_hexdigest(json.dumps([sources, *stops] if stops else sources).encode())
            self.variables = {node.name for tree in trees.values() for node in tree.find_all(nodes.Name)}
            literals = [literal for tree in trees.values() for literal in _literals(tree)]
            self.control_tokens = ControlTokens(tokenizer, {getattr(*literal) for literal in literals})
            for node, field in literals:
                setattr(node, field, self.control_tokens.trust_literal(getattr(node, field)))
            self._templates = {name: environment.from_tree(tree) for name, tree in trees.items()}
        except (jinja2.TemplateError, ValueError, TypeError, KeyError) as error:
            if tokenizer.files.given_template:
                line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                raise SetupError(f"--chat-template{line}: this is not Jinja ({error}); mend the file") from None
            path = tokenizer.files.path
            raise SetupError(f"the chat template in {path} is damaged: {error}; download it again") from None
        self._special_tokens = {
            name: self.control_tokens.trust(text) for name, text in tokenizer.special_tokens.items()
        }

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        now: datetime,
        budget: sandbox.RenderBudget,
        *,
        continue_last: bool = False,
        reads_images: bool = False,
    ) -> RenderedPrompt:
        """A model that reads images gets each content as a list of parts, with an image for each `IMAGE_TAG`."""
        defaults = {"add_generation_prompt": not continue_last, "documents": None, "strftime_now": now.strftime}
        variables = {**self._special_tokens, **defaults, **variables, sandbox.BUDGET: budget}
        template = (variables.get("tools") and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise RequestError("this model has no chat template for messages; use /v1/completions", field="messages")
        if continue_last:  # the blank shows whether the template trims the message
            messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_END_TAG} "}]
        if reads_images:
            messages = [{**message, "content": _parts(message["content"] or "")} for message in messages]
        try:
            text = template.render(variables, messages=messages)
            if continue_last:
                text = _cut_at_end_tag(text)
        except sandbox.OverBudget:
            raise
        except Exception as error:  # a template is a program, and may fail in any way on input it dislikes
            reason = _without_tags(str(error))[:_REASON_CHARS]
            raise RequestError(f"the model's chat template refused the messages: {reason}", field="messages") from None
        return self.control_tokens.untag(text.replace(_END_TAG, ""))


def _literals(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Each node that holds some of the template's own text, and the field that has it."""
    yield from ((node, "data") for node in tree.find_all(nodes.TemplateData))
    yield from ((node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _parts(content: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for text in content.split(IMAGE_TAG):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]


def _cut_at_end_tag(text: str) -> str:
    kept, tag, rest = text.rpartition(_END_TAG)
    if not tag:
        raise ValueError("it leaves out the end of the message that continue_final_message names")
    return kept if rest.startswith(" ") else kept.rstrip()


def _without_tags(text: str) -> str:
    for tag in _TAGS:
        text = text.replace(tag, "")
    return text


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if isinstance(indent, int):
        sandbox.check_length(indent)
    text = encoder.encode(value) if indent is None else sandbox.join(encoder.iterencode(value))
    for tag in _TAGS if ensure_ascii else ():
        text = text.replace(json.dumps(tag).strip('"'), tag)
    return text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
