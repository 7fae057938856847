# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""Fill in the middle (FIM): the prompt that asks a code model for the text between a prefix and a suffix."""

from typing import NamedTuple

from baton.text.control_tokens import ControlTokens, RenderedPrompt
from baton.text.tokenizer import Tokenizer


class FimFormat(NamedTuple):
    markers: tuple[str, str, str]  # before, between and after the two texts
    endings: tuple[str, ...] = ()  # tokens that end the middle, besides the model's stop tokens
    is_suffix_first: bool = False

    def prompt(self, prefix: str, suffix: str, control_tokens: ControlTokens) -> RenderedPrompt:
        before, between, after = map(control_tokens.trust, self.markers)
        first, second = (suffix, prefix) if self.is_suffix_first else (prefix, suffix)
        return control_tokens.untag(f"{before}{first}{between}{second}{after}")


_FORMATS = (
    FimFormat(  # Qwen, Granite 4 and Phi-4
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),
    ),
    FimFormat(("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), ("<|endoftext|>", "<file_sep>")),  # Granite 3
    FimFormat(("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), ("<｜end▁of▁sentence｜>",)),  # DeepSeek
    FimFormat(("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"), ("<|endoftext|>",)),  # GLM
    FimFormat(("▁<PRE>", "▁<SUF>", "▁<MID>"), ("▁<EOT>",)),  # Code Llama
    FimFormat(("[SUFFIX]", "[PREFIX]", ""), is_suffix_first=True),  # Codestral
)


def find_fim_format(tokenizer: Tokenizer) -> FimFormat | None:
    for each in _FORMATS:
        if all(tokenizer.token_id(marker) is not None for marker in each.markers if marker):
            return each
    return None
