import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from baton.core.request import Output, PromptReport, Request
from baton.engine.choice import Choice, TextOptions
from baton.text.tokenizer import Tokenizer

pytestmark = pytest.mark.fast

TEXT = st.text() | st.text("ab é😀\n")


def stream(tokenizer, tokens, stops=()):
    request = Request(id="r", prompt=[1], max_new_tokens=len(tokens))
    choice = Choice(0, request, TextOptions(tuple(stops)), tokenizer)
    pieces = []
    for count, token in enumerate(tokens, 1):
        if not choice.finish:
            finish = "length" if count == len(tokens) else None
            pieces.append(choice.push(Output("r", token, None, finish, PromptReport(), 0)))
    assert "".join(pieces) == choice.text
    return choice


@given(text=TEXT, stops=st.lists(st.text("ab é😀\n", min_size=1, max_size=4), max_size=3), data=st.data())
def test_pieces_join_to_the_text_before_the_first_stop(tokenizer, text, stops, data):
    [tokens] = tokenizer.encode([text], add_special_tokens=False)
    text = tokenizer.decode(tokens)
    if text:
        start = data.draw(st.integers(0, len(text) - 1))
        stops = stops + data.draw(st.sampled_from([[], [text[start : start + 5]]]))
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    choice = stream(tokenizer, tokens, stops)
    assert (choice.text, choice.matched is not None) == (text, end is not None)


@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=30))
def test_any_tokens_decode_as_they_would_whole(tokenizer, tokens):
    whole = tokenizer.decode(tokens)
    assert stream(tokenizer, tokens).text == whole
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace") == whole


def test_a_tokenizer_that_strips_a_leading_space_keeps_the_one_after_the_prompt(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    assert stream(Tokenizer(tmp_path), [1, 2, 0]).text == " twos one"
