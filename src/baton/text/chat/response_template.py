"""Converts a checkpoint's `response_template`, as transformers defines it, into Baton's descriptions.

Its markers are regexes, and a grammar needs markup. So each regex is expanded into the texts that it stands for.
"""

import re
from dataclasses import replace
from typing import Any

from baton.text.chat.formats import (
    ArgumentSyntax,
    BareKeyArguments,
    JsonArguments,
    KeywordArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
    trigger_of,
)
from baton.text.regex_texts import texts_of

Field = dict[str, Any]

# The template is a checkpoint's data, and may have any shape.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, StopIteration, re.error)
_MAX_SPELLINGS = 16


def reasoning_format_of(template: dict[str, Any]) -> ReasoningFormat | None:
    fields = template["fields"]
    if (field := next(filter(None, map(fields.get, ("reasoning_content", "thinking", "reasoning"))), None)) is None:
        return None
    closer = _spellings(field, "close")[0].strip()
    opener = max(_spellings(field, "open"), key=len).strip() or closer.replace("/", "", 1)
    if not closer or opener == closer:
        raise ValueError("its reasoning has no markers")
    content = fields.get("content", {})
    text_openers = tuple(filter(str.strip, _spellings(content, "open")))
    text_closer = _spellings(content, "close")[0].strip() if text_openers else ""
    return ReasoningFormat(opener, closer, text_openers=text_openers, text_closer=text_closer)


def tool_format_of(template: dict[str, Any]) -> ToolFormat | None:
    if (field := template["fields"].get("tool_calls")) is None:
        return None
    opens, closes = _spellings(field, "open"), _spellings(field, "close")
    if field["content"] == "python-call-list":
        starts = tuple(f"{each} [{{name}}(" for each in opens)
        return ToolFormat(starts, (", {name}(",), closer=f"]{closes[0]}", arguments=KeywordArguments())
    syntax = _syntax(field)
    if isinstance(syntax, KeywordArguments):  # the closing bracket belongs to the arguments
        closes = [each.removeprefix(")") for each in closes]
    if "{name}" not in opens[0]:
        head = _json_head(field)
        if field.get("transform_each") or ("transform" not in field and not field.get("repeats")):
            return ToolFormat(tuple(f"{each} [ {head}" for each in opens), (f", {head}",), ("}",), f" ] {closes[0]}")
        opens, closes = [f"{each} {head}" for each in opens], [f"}} {each}" for each in closes]
    starts = tuple(each for each in opens if trigger_of(each) or each.lstrip().startswith(('{"', "[")))
    if not starts:
        raise ValueError("its calls have no opening marker")
    continuations = tuple(opens) if field.get("repeats") else ()
    if all(map(str.strip, closes)):
        return ToolFormat(starts, continuations, tuple(closes), arguments=syntax)
    return ToolFormat(starts, continuations, closer=max(closes, key=len), arguments=syntax)  # only the last call has it


def with_written_tail(declared: ToolFormat, written_call: str) -> ToolFormat:
    """transformers skips text between tags, so a checkpoint need not declare what follows the last one."""
    if not isinstance(declared.arguments, TaggedArguments):
        return declared
    after_items = written_call.rpartition(declared.arguments.other_item.partition("{value}")[2].strip())[2]
    filler = after_items.partition(declared.tails[0].strip() or "\0")[0]
    return replace(declared, tails=tuple(filler + tail for tail in declared.tails))


def _syntax(field: Field) -> ArgumentSyntax:
    options = field.get("content_args", {})
    if field["content"] == "json":
        return BareKeyArguments(options["string_delims"][0][0]) if options.get("unquoted_keys") else JsonArguments()
    if field["content"] != "xml-inline":
        raise ValueError(f"its calls have the content type {field['content']}")
    item = _expand(options["tag_pattern"])[0]
    if "".join(item.split()) == "{key}={value}":
        return KeywordArguments()
    if not re.fullmatch(r"[^{]+\{key\}.+\{value\}\s*\S.*", item, re.DOTALL):
        raise ValueError("its arguments have no tags around their keys and values")
    return TaggedArguments(item, item)


def _json_head(field: Field) -> str:
    """The start of an object that has a call's name and arguments, under the keys that the transform reads."""
    if field["content"] != "json":
        raise ValueError("its calls have no name")
    function = field.get("transform", {}).get("function")
    paths = function if isinstance(function, dict) else {"name": "name", "arguments": "arguments"}
    name, arguments = (paths[key].strip("{}").removeprefix("content.") for key in ("name", "arguments"))
    return f'{{"{name}": "{{name}}", "{arguments}": '


def _spellings(field: Field, side: str) -> list[str]:
    if (literal := field.get(side)) is not None:
        return [literal] if isinstance(literal, str) else list(map(str, literal))
    return _expand(field.get(f"{side}_pattern", ""))


def _expand(pattern: str) -> list[str]:
    return list(dict.fromkeys(texts_of(pattern, _MAX_SPELLINGS, _markup_of)))


def _markup_of(kind: str, value: Any, names: dict[int, str]) -> list[str] | None:
    """Groups become holes, and conditions are dropped. White space in markup is optional anyway."""
    if kind in ("AT", "ASSERT", "ASSERT_NOT"):
        return [""]
    if kind == "SUBPATTERN" and value[0] in names:
        return [f"{{{names[value[0]]}}}" if names[value[0]] in ("name", "key", "value") else "{id}"]
    if kind == "CATEGORY" and str(value) == "CATEGORY_SPACE":
        return ["\n"]
    if kind.endswith("_REPEAT") and len(value[2]) == 1:
        inner, detail = value[2][0]
        category = str(detail[0][1]) if str(inner) == "IN" else ""
        if category == "CATEGORY_SPACE" or (str(inner) == "LITERAL" and chr(detail).isspace()):
            return ["\n"]
        if category in ("CATEGORY_DIGIT", "CATEGORY_WORD"):
            return ["{id}"]
    return None
