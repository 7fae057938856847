"""SGLang's conversation templates, which are FastChat's: role names and separators. They are rewritten as Jinja."""

import json
from typing import NamedTuple

from msgspec import Struct

from baton.text.tokenizer_files import GivenTemplate

# Only the first message may be a system message. The history mender adapts a chat that this template refuses.
_BODY = """
{% macro text(content) %}
  {% if content is string %}
    {{- content -}}
  {% else %}
    {% for part in content or [] %}
      {{- part.text if part.type == 'text' else raise_exception('it has no place for an image') -}}
    {% endfor %}
  {% endif %}
{% endmacro %}
{% set has_system = messages[0].role == 'system' %}
{% set system_message = text(messages[0].content) if has_system else default_system_message %}
{{- system[0] + system_message + system[1] if system_message else without_system -}}
{% for message in (messages[1:] if has_system else messages) %}
  {% set side = ['user', 'assistant'].index(message.role) %}
  {% if alternates and side != loop.index0 % 2 %}{{ raise_exception('roles must alternate') }}{% endif %}
  {% set opener, closer = first_turn if loop.first and first_turn else turns[side] %}
  {% set content = text(message.content) %}
  {{- opener + content + closer if content else empty_turns[side] -}}
{% endfor %}
{{- empty_turns[1] if add_generation_prompt else '' -}}
"""


class _Style(NamedTuple):
    """The text between the parts of a prompt. `{sep}` and `{sep2}` stand for the template's separators."""

    system_closer: str = ""
    without_system: str | None = None  # replaces the system turn if there is no system message
    after_role: str = ""
    after_empty_role: str = ""
    closers: tuple[str, str] = ("{sep}", "{sep}")  # of a user's turn, and of an assistant's
    first_closer: str | None = None  # set if the first turn has no role, because the system turn opens it
    alternates: bool = False  # the style takes a turn's role from its position


STYLES = {
    "ADD_COLON_SINGLE": _Style("{sep}", after_role=": ", after_empty_role=":"),
    "ADD_COLON_TWO": _Style(
        "{sep}", after_role=": ", after_empty_role=":", closers=("{sep}", "{sep2}"), alternates=True
    ),
    "CHATML": _Style("{sep}\n", after_role="\n", after_empty_role="\n", closers=("{sep}\n", "{sep}\n")),
    "GEMMA3": _Style(first_closer="{sep}", alternates=True),
    "LLAMA2": _Style(
        without_system="[INST] ", after_role=" ", closers=("{sep}", "{sep2}"), first_closer=" ", alternates=True
    ),
}


class ConversationTemplate(Struct, frozen=True):
    """The fields of SGLang's JSON file."""

    system: str
    user: str
    assistant: str
    sep_style: str
    sep: str = "\n"
    sep2: str | None = None  # the default is `sep`
    stop_str: str | list[str] | None = None
    system_message: str = ""  # for a chat that has none

    def as_jinja(self, around_system: tuple[str, str] | None = None) -> GivenTemplate:
        """`around_system` is the text before and after the system message. The default is a line with `system`."""
        style, roles = STYLES[self.sep_style], (self.user, self.assistant)

        def filled(text: str) -> str:
            return text.format(sep=self.sep, sep2=self.sep if self.sep2 is None else self.sep2)

        before, after = around_system or (f"{self.system}\n", "")
        after += filled(style.system_closer)
        variables = {
            "system": [before, after],
            "default_system_message": self.system_message,
            "without_system": before + after if style.without_system is None else style.without_system,
            "first_turn": [] if style.first_closer is None else ["", filled(style.first_closer)],
            "turns": [[role + style.after_role, filled(end)] for role, end in zip(roles, style.closers, strict=True)],
            "empty_turns": [role + style.after_empty_role for role in roles],
            "alternates": style.alternates,
        }
        # A JSON string is also a Jinja string literal, so nothing inside it is evaluated.
        lines = (f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in variables.items())
        stops = [self.stop_str] if isinstance(self.stop_str, str) else self.stop_str or []
        return GivenTemplate("\n".join(lines) + _BODY, tuple(filter(None, stops)), is_fastchat=True)


def _inst(system_opener: str, system_closer: str, lead: str = "") -> GivenTemplate:
    stops = ["[INST]", "[/INST]", system_opener, system_closer]
    template = ConversationTemplate("", "[INST]", "[/INST]", "LLAMA2", " ", " </s><s>", stops)
    return template.as_jinja((f"{lead}{system_opener}\n", f"\n{system_closer}\n\n"))


_HELPFUL = "You are a helpful assistant."
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_IM_ROLES = ("<|im_start|>system", "<|im_start|>user", "<|im_start|>assistant")
_GEMMA_ROLES = ("", "<start_of_turn>user\n", "<start_of_turn>model\n")

BUILT_IN = {
    "chatml": ConversationTemplate(
        *_IM_ROLES, "CHATML", "<|im_end|>", stop_str=["<|endoftext|>", "<|im_end|>"], system_message=_HELPFUL
    ).as_jinja(),
    "gemma-it": ConversationTemplate(
        *_GEMMA_ROLES, "GEMMA3", "<end_of_turn>\n", stop_str="<end_of_turn>", system_message=_HELPFUL
    ).as_jinja(("<start_of_turn>user\n", "\n\n")),
    "internlm2-chat": ConversationTemplate(
        *_IM_ROLES, "ADD_COLON_SINGLE", stop_str=["<|im_end|>", "<|action_end|>"]
    ).as_jinja(),
    "llama-2": _inst("<<SYS>>", "<</SYS>>", lead="[INST] "),
    "mistral": _inst("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "vicuna_v1.1": ConversationTemplate(
        "", "USER", "ASSISTANT", "ADD_COLON_TWO", " ", "</s>", system_message=_VICUNA
    ).as_jinja(("", "")),
}
