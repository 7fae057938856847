# ruff: noqa: E501, RUF001 (a template's line cannot be broken, and DeepSeek's markers have full-width bars)
"""Small chat templates that write calls, and are particular about histories, as each family's own template does."""

import re
from typing import NamedTuple

from tests.text.saved_tokenizers import Prompter, byte_level, special, write_folder

END = "<|end_turn|>"
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]+\]")
_AS_TEXT = "{{ value if value is string else value | tojson }}"
_PYTHON = "{{ value | tojson if value is string or value is iterable else value }}"
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_GEMMA_VALUE = """{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, each in v | dictsort(true) %}{{ k }}:{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is iterable %}[{% for each in v %}{{ write(each) }}
{{- ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
ALTERNATES = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- if m.role == 'assistant' and not m.content %}{{ raise_exception('an answer is empty') }}{% endif %}{% endfor %}"""
FIRST_SYSTEM_ONLY = """{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('system comes first') }}
{%- endfor %}{% if not messages | selectattr('role', '==', 'user') | list %}{{ raise_exception('no user') }}{% endif %}"""
_SHORT_IDS = """{% for m in messages %}{% for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception('bad id') }}
{%- endfor %}{% endfor %}"""
_ONE_CALL = """{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}
{%- endfor %}"""


def each_argument(item, separator=""):
    return f"{{% for key, value in f.arguments.items() %}}{item}{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"


def chat_template(
    call, opener="", separator="", closer="", *, think=None, rules="", tools=True, text="{{ m.content }}"
):
    """`call` writes the function `f` of the call `c`."""
    reasoning = (
        f"{{% if m.reasoning_content %}}{think[0]}{{{{ m.reasoning_content }}}}{think[1]}{{% endif %}}" if think else ""
    )
    body = (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}" * tools
        + "{% for m in messages %}<|turn|>{{ m.role }}\n"
        + f"{{% if m.role != 'assistant' %}}{{{{ m.content }}}}{{% else %}}{reasoning}{text}"
        + f"{{% if m.tool_calls %}}{opener}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        + f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}{closer}{{% endif %}}{{% endif %}}{END}{{% endfor %}}"
        + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    return rules + body.replace("%}\n", "%}{{ '\\n' }}").replace("%} ", "%}{{ ' ' }}").removesuffix("\n")


class Family(NamedTuple):
    parser: str
    template: str
    has_raw_strings: bool = False  # they cannot hold the markup that ends them
    settings: dict = {}  # noqa: RUF012


def _dsml(parser, block, gap=""):
    tag = f"｜DSML｜{gap}"
    item = f'<{tag}parameter name="{{{{ key }}}}" string="{{{{ (value is string) | tojson }}}}">{_AS_TEXT}</{tag}parameter>\n'
    call = f'<{tag}invoke name="{{{{ f.name }}}}">\n{each_argument(item)}</{tag}invoke>\n'
    return Family(parser, chat_template(call, f"\n\n<{tag}{block}>\n", "", f"</{tag}{block}>", think=_THINK), True)


_THINK = ("<think>", "</think>")
_PYTHON_CALL = "{{ f.name }}(" + each_argument("{{ key }}=" + _PYTHON, ", ") + ")"
_DEEPSEEK = {"opener": "<｜tool▁calls▁begin｜>", "closer": "<｜tool▁calls▁end｜>", "tools": False}
_GLM_ITEM = "<arg_key>{{ key }}</arg_key>@<arg_value>" + _AS_TEXT + "</arg_value>@"
_GLM_CALL = "<tool_call>{{ f.name }}@" + each_argument(_GLM_ITEM) + "</tool_call>"
_QWEN_ITEM = "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"

FAMILIES = {
    "hermes": Family(
        "hermes",
        chat_template(f"<tool_call>\n{_JSON}\n</tool_call>", "{{ '\\n' if m.content }}", "\n", think=_THINK),
    ),
    "qwen_xml": Family(
        "qwen3_coder",
        chat_template(
            "<tool_call>\n<function={{ f.name }}>\n" + each_argument(_QWEN_ITEM) + "</function>\n</tool_call>",
            *("\n\n", "\n"),
            think=("<think>\n", "\n</think>\n\n"),
            rules=FIRST_SYSTEM_ONLY,
        ),
        True,
    ),
    "glm45": Family("glm45", chat_template(_GLM_CALL.replace("@", "\n"), "\n", "\n", think=_THINK), True),
    "glm47": Family("glm47", chat_template(_GLM_CALL.replace("@", ""), think=_THINK), True),
    "gemma4": Family(
        "gemma4",
        chat_template(
            "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
            closer="<|tool_response>",
            think=("<|channel>thought\n", "\n<channel|>"),
            rules=_GEMMA_VALUE,
        ),
        True,
    ),
    "harmony": Family(
        "gpt-oss",
        chat_template(
            "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            "{{ f.arguments | tojson }}<|call|>{% endif %}",
            think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
            text="{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% elif m.content %}"
            "<|channel|>commentary<|message|>{{ m.content }}<|end|><|start|>assistant{% endif %}",
        ),
    ),
    "llama3": Family(
        "llama3",
        chat_template(
            _JSON.replace('"arguments"', '"parameters"'), rules=_ONE_CALL, text="{{ m.content if not m.tool_calls }}"
        ),
    ),
    "mistral_list": Family(
        "mistral",
        chat_template(_JSON[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]", rules=ALTERNATES + _SHORT_IDS),
    ),
    "mistral": Family(
        "mistral",
        chat_template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", think=("[THINK]", "[/THINK]"), rules=ALTERNATES
        ),
    ),
    "deepseek_v3": Family(
        "deepseekv3",
        chat_template(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\\n```json\\n' + f.arguments }}\n```<｜tool▁call▁end｜>",
            separator="\n",
            **_DEEPSEEK,
        ),
    ),
    "deepseek_v31": Family(
        "deepseekv31",
        chat_template(
            "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>", **_DEEPSEEK
        ),
    ),
    "deepseek_v32": _dsml("deepseekv32", "function_calls"),
    "deepseek_v4": _dsml("deepseekv4", "tool_calls"),
    "deepseek_v41": _dsml("deepseekv41", "calls", " "),
    "kimi": Family(
        "kimi_k2",
        chat_template(
            "<|tool_call_begin|>{{ c.id if ':' in c.id else 'functions.' + f.name + ':0' }}"
            "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
            *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        ),
    ),
    "lfm2": Family("lfm2", chat_template(_PYTHON_CALL, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>")),
    "pythonic": Family(
        "pythonic", chat_template(_PYTHON_CALL, "[", ", ", "]", text="{{ m.content if not m.tool_calls }}")
    ),
    "granite3": Family("granite3", chat_template(_JSON, "<|tool_call|>[", ", ", "]")),
    "nemotron_h": Family("nemotron_h", chat_template(_JSON, "<TOOLCALL>[", ", ", "]</TOOLCALL>", think=_THINK)),
    "functionary": Family("functionary", chat_template("<function={{ f.name }}>{{ f.arguments | tojson }}</function>")),
}


def _declaring(call, tool_calls, has_raw_strings=False, **markup):
    """A format that only the checkpoint's `response_template` describes."""
    fields = {"thinking": {"open": "<|muse|>", "close_pattern": r"<\|mused\|>\s*"}, "tool_calls": tool_calls}
    declared = {"start_anchor": "<|turn|>assistant\n", "fields": fields | {"content": {"close": END}}}
    template = chat_template(call, think=("<|muse|>", "<|mused|>"), **markup)
    return Family("", template, has_raw_strings, {"response_template": declared})


_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DECLARED = {
    "declared_tags": _declaring(
        '<use tool="{{ f.name }}">' + each_argument('\n<with key="{{ key }}">' + _AS_TEXT + "</with>") + "</use>",
        {
            "open_pattern": r'<use tool="(?P<name>[^"]+)">',
            "close_pattern": r"</use>\s*",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r'<with key="(?P<key>\w+)">(?P<value>.*?)</with>'},
            "transform": _NAMED,
        },
        True,
    ),
    "declared_list": _declaring(
        '{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}',
        {
            "open": "<|act|>",
            "close": "<|acted|>",
            "content": "json",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{with}"}},
        },
        opener="<|act|>[",
        separator=", ",
        closer="]<|acted|>",
    ),
    "declared_keywords": _declaring(
        _PYTHON_CALL,
        {"open": "<|act|>", "close": "<|acted|>", "content": "python-call-list"},
        opener="<|act|>[",
        separator=", ",
        closer="]<|acted|>",
    ),
}
ALL_FAMILIES = FAMILIES | DECLARED


def markers_in(template):
    return sorted(set(_SPECIAL.findall(template)) | {END})


def prompter_for(template, folder, *, has_special_markers=True, settings=None, **parsers):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([special(each) for each in (markers_in(template) if has_special_markers else [END])])
    files = {"tokenizer.json": tokenizer, "chat_template.jinja": template}
    files["tokenizer_config.json"] = {"eos_token": END, "bos_token": END, **(settings or {})}
    return Prompter(write_folder(folder, files), **parsers)
