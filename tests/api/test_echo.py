"""Each token of an echoed prompt is at its offset, under any kind of tokenizer."""

import asyncio

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from baton.api.openai.echo import echo_of_ids, echo_of_text
from baton.checkpoint.hub import find_folder
from baton.runtime.tasks import TimeSlice
from baton.text.tokenizer import Tokenizer
from tests.checkpoints import REAL_MODEL
from tests.sentencepiece_model import write_tokenizer

pytestmark = pytest.mark.fast

TEXT = st.lists(st.sampled_from(["The", " cat", "</s>", "e\u0301", *" \n1é😀ﬁ"]), min_size=1, max_size=8).map("".join)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    tokenizer = Tokenizer(find_folder(REAL_MODEL))
    folder, trimming = tmp_path_factory.mktemp("trimming"), tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    trimming.post_processor = processors.ByteLevel(trim_offsets=True)
    trimming.save(str(folder / "tokenizer.json"))
    normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    return {
        "bytes": tokenizer,
        "trimming": Tokenizer(folder),
        "sentencepiece": Tokenizer(write_tokenizer(tmp_path_factory.mktemp("sentencepiece"))),
        "normalising": Tokenizer(write_tokenizer(tmp_path_factory.mktemp("normalising"), normalizer)),
    }


def placed(tokenizer, text, as_ids=False):
    [tokens] = tokenizer.encode([text], add_special_tokens=True)
    echo = asyncio.run((echo_of_ids if as_ids else echo_of_text)(tokens if as_ids else text, tokenizer, TimeSlice()))
    assert echo.text == (tokenizer.decode(tokens) if as_ids else text)
    assert len(echo.offsets_chars) == len(tokens)
    return echo.text, list(zip(echo.token_texts(tokens, tokenizer), echo.offsets_chars, strict=True))


@pytest.mark.parametrize("kind", ["bytes", "trimming", "sentencepiece", "normalising"])
@given(prompt=TEXT, as_ids=st.booleans())
def test_each_token_is_at_its_offset(kinds, kind, prompt, as_ids):
    text, tokens = placed(kinds[kind], prompt, as_ids)
    assert [offset for _, offset in tokens] == sorted(offset for _, offset in tokens)
    for token, offset in tokens:
        if "\ufffd" in token:  # part of a character
            assert not text[offset : offset + len(token) + 1].isascii()
        else:
            assert text.startswith(token, offset) or (token, offset) == ("<s>", 0)


def test_tokens_keep_their_own_spaces_and_the_prompts_own_spelling(kinds):
    assert placed(kinds["trimming"], "The  cat")[1] == [("The", 0), (" ", 3), (" cat", 4)]
    assert placed(kinds["sentencepiece"], "The cat")[1] == [("<s>", 0), ("The", 0), (" cat", 3)]
    assert placed(kinds["normalising"], "CAT ﬁ")[1] == [("<s>", 0), ("CAT", 0), (" ", 3), ("", 4), ("ﬁ", 4)]
