"""Tool call formats (Hermes, Llama 3, Mistral), and the grammars that force a model to follow them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from baton.text.grammar import ANY_TEXT, Lark, json_expression


@dataclass(frozen=True)
class ToolFormat:
    """Calls are JSON objects: `opener before CALL between CALL ... after closer`."""

    opener: str
    closer: str = ""
    before: str = ""
    after: str = ""
    between: str | None = None  # None: each call has an opener and a closer of its own
    arguments_key: str = "arguments"
    opener_is_optional: bool = False  # an answer that starts with an object is a call

    def write(self, calls: list[tuple[str, Any]]) -> str:
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        return "\n".join(f"{self.opener}{self.before}{group}{self.after}{self.closer}" for group in groups)

    def expression(self, lark: Lark, schemas: Mapping[str, dict[str, Any]], *, many: bool, or_text: bool) -> str:
        """A grammar for calls to tools with these schemas. With `or_text`, plain text may precede or replace them."""
        call = lark.rule(" | ".join(self._call(lark, name, schema) for name, schema in schemas.items()))
        listed = f"{call} ({lark.marker(self.between)} {call})*" if many and self.between else call
        opened = lark.rule(f"{lark.marker(self.before)} {listed} {lark.marker(self.after)} {lark.marker(self.closer)}")
        opener = lark.marker(self.opener)
        more = f'("\\n" {opener} {opened})*' if many and self.between is None else ""
        if self.opener_is_optional:
            return f"{opener}? {opened} | /\\s*[^{{\\s](.|\\n)*/" if or_text else opened
        return (
            f"{ANY_TEXT} | {lark.text_up_to(self.opener)} {opened} {more}" if or_text else f"{opener} {opened} {more}"
        )

    def _call(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{json.dumps(head, ensure_ascii=False)} {lark.rule(json_expression(schema))} "}}"'


HERMES = ToolFormat("<tool_call>", "</tool_call>", before="\n", after="\n")
LLAMA3 = ToolFormat("<|python_tag|>", between="; ", arguments_key="parameters", opener_is_optional=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", before=" [", after="]", between=", ")


def find_tool_format(name: str | None, template_source: str) -> ToolFormat:
    if name is not None:
        return {"llama3": LLAMA3, "mistral": MISTRAL}.get(name, HERMES)
    if MISTRAL.opener in template_source:
        return MISTRAL
    return LLAMA3 if "ipython" in template_source and HERMES.opener not in template_source else HERMES


def describe_tools_in_text(
    messages: list[dict[str, Any]], tools: list[Any], tool_format: ToolFormat, trust: Callable[[str], str]
) -> list[dict[str, Any]]:
    """For templates without tool support: rewrites tools, calls and results as plain messages.

    `trust` lets the markers that are written here become control tokens.
    """
    tool_format = replace(tool_format, opener=trust(tool_format.opener), closer=trust(tool_format.closer))

    def element(name: str, content: str) -> str:
        return f"{trust(f'<{name}>')}\n{content}\n{trust(f'</{name}>')}"

    plain: list[dict[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (element("tool_response", message["content"]) for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
            ]
            plain.append(
                {**message, "content": f"{message['content']}\n{tool_format.write(calls)}".lstrip()}
                if calls
                else message
            )
    if not tools:
        return plain
    listing = element("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    example = tool_format.write([("the function's name", {"an argument": "its value"})])
    description = f"You can call these functions:\n{listing}\nWrite each call like this:\n{example}"
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": f"{plain[0]['content']}\n\n{description}"}, *plain[1:]]
    return [{"role": "system", "content": description}, *plain]
