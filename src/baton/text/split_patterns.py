"""The regular expressions by which most byte-level tokenizers cut a text into words."""

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def words(digits: str = "", letters: str = r"\p{L}") -> str:
    """As in Llama 3 and Qwen. `digits` is a quantifier, for numbers that are not cut at every digit."""
    return rf"{CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{BLANKS}"


def cased_words(digits: str = "", ending: str = "") -> str:
    """As in Mistral's Tekken, where a capital letter starts a new word."""
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
