# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""The formats of the supported families, under SGLang's names for `--tool-call-parser` and `--reasoning-parser`."""

from dataclasses import replace
from typing import Any

from baton.text.chat.formats import BareKeyArguments, KeywordArguments, ReasoningFormat, TaggedArguments, ToolFormat


def _calls(head: str, tail: str = "", *, opener: str = "", separator: str = "", **rest: Any) -> ToolFormat:
    return ToolFormat((opener + head,), (separator + head,), (tail,), **rest)


def _json_list(opener: str, closer: str = "") -> ToolFormat:
    return _calls(_JSON_HEAD, "}", opener=f"{opener}[", separator=", ", closer=f"]{closer}")


def _dsml(block: str, gap: str = "") -> ToolFormat:
    parameter, invoke = f"｜DSML｜{gap}parameter", f"｜DSML｜{gap}invoke"
    items = (f'<{parameter} name="{{key}}" string="{flag}">{{value}}</{parameter}>\n' for flag in ("true", "false"))
    return _calls(
        f'<{invoke} name="{{name}}">\n',
        f"</{invoke}>\n",
        opener=f"<｜DSML｜{gap}{block}>\n",
        closer=f"</｜DSML｜{gap}{block}>",
        arguments=TaggedArguments(*items),
    )


_JSON_HEAD = '{"name": "{name}", "arguments": '
_LLAMA_HEADS = (
    '{"name": "{name}", "parameters": ',
    '{"type": "function", "name": "{name}", "parameters": ',
    _JSON_HEAD,
)
_QWEN_ITEM = "<parameter={key}>\n{value}\n</parameter>\n"
_GLM_ITEM = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
_DEEPSEEK = {"opener": "<｜tool▁calls▁begin｜>", "closer": "<｜tool▁calls▁end｜>"}
_MISTRAL_HEADS = ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")
# The template puts the recipient first, and the model puts the channel first.
_HARMONY_HEADS = tuple(
    f"{address} {content_type}<|message|>"
    for address in (
        " to=functions.{name}<|channel|>commentary",
        "<|channel|>commentary to=functions.{name}",
        "<|channel|>analysis to=functions.{name}",
    )
    for content_type in ("json", "<|constrain|> json", "code", "")
)

HERMES = _calls(f"<tool_call>\n{_JSON_HEAD}", "}\n</tool_call>", separator="\n")
LFM2 = _calls(
    "{name}(", opener="<|tool_call_start|>[", separator=", ", closer="]<|tool_call_end|>", arguments=KeywordArguments()
)
_GLM = _calls("<tool_call>{name}\n", "</tool_call>", separator="\n", arguments=TaggedArguments(_GLM_ITEM, _GLM_ITEM))
_GRANITE3 = _json_list("<|tool_call|> ")
_MISTRAL = ToolFormat(_MISTRAL_HEADS, _MISTRAL_HEADS, call_id="{hash}")
_MISTRAL_LIST = replace(_json_list("[TOOL_CALLS] "), tails=("}", ', "id": "{id}"}'), call_id="{hash}")

# Where a name has several formats, the model's template decides between them.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), (HERMES,)),
    **dict.fromkeys(("glm", "glm45", "glm47"), (_GLM,)),
    "qwen3_coder": (
        _calls(
            "<tool_call>\n<function={name}>\n",
            "</function>\n</tool_call>",
            separator="\n\n",
            arguments=TaggedArguments(_QWEN_ITEM, _QWEN_ITEM),
        ),
    ),
    "llama3": (
        ToolFormat(
            (*_LLAMA_HEADS, *(f"<|python_tag|>{head}" for head in _LLAMA_HEADS)),
            tuple(f"{separator}{head}" for separator in ("; ", "\n") for head in _LLAMA_HEADS),
            ("}",),
        ),
    ),
    "mistral": (_MISTRAL_LIST, _MISTRAL),
    "gemma4": (
        _calls(
            "<|tool_call>call:{name}", "<tool_call|>", closer="<|tool_response>", arguments=BareKeyArguments('<|"|>')
        ),
    ),
    "gpt-oss": (ToolFormat(_HARMONY_HEADS, (), ("<|call|>",)),),
    "deepseekv3": (
        _calls(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
            "\n```<｜tool▁call▁end｜>",
            separator="\n",
            **_DEEPSEEK,
        ),
    ),
    "deepseekv31": (_calls("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", "<｜tool▁call▁end｜>", **_DEEPSEEK),),
    "deepseekv32": (_dsml("function_calls"),),
    "deepseekv4": (_dsml("tool_calls"),),
    "deepseekv41": (_dsml("calls", gap=" "),),
    "kimi_k2": (
        _calls(
            "<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
            opener="<|tool_calls_section_begin|>",
            closer="<|tool_calls_section_end|>",
            call_id="functions.{name}:{index}",
        ),
    ),
    "lfm2": (LFM2,),
    "pythonic": (_calls("{name}(", opener="[", separator=", ", closer="]", arguments=KeywordArguments()),),
    # SGLang has no names for these.
    "granite3": (_GRANITE3,),
    "nemotron_h": (_json_list("<TOOLCALL>", "</TOOLCALL>"),),
    "functionary": (_calls("<function={name}>", "</function>"),),
}

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "gpt-oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        text_openers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|> json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        text_closer="<|end|><|start|>assistant",
    ),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "mistral": MISTRAL_THINK,
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    **dict.fromkeys(("qwen3", "deepseek-v3", "deepseek-v4", "glm45", "kimi_k2", "nemotron_3"), THINK),
    **dict.fromkeys(("deepseek-r1", "qwen3-thinking"), replace(THINK, starts_open=True)),
}
