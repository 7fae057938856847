"""A folder with only `tekken.json` gives the ids that transformers' conversion of it gives."""

import json
from base64 import b64encode

import pytest
from transformers.integrations.mistral.tokenizer import MistralConverter

from baton.checkpoint.hub import find_folder
from baton.text.split_patterns import cased_words
from baton.text.tokenizer import Tokenizer
from tests.checkpoints import REAL_MODEL
from tests.models.prompts import PROMPTS

pytestmark = pytest.mark.fast

TEXTS = [*PROMPTS.values(), "[INST]HelloThere  12345\n\n cafe\u0301 नमस्ते 🙂[/INST]<SPECIAL_9>"]


def write_tekken(folder, **changes):
    real = Tokenizer(find_folder(REAL_MODEL))
    pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *map(real.token_bytes, range(17, 5000))])
    content = {
        "config": {"pattern": cased_words(), "default_vocab_size": 4000, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [
            {"rank": rank, "token_str": each} for rank, each in enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(content | changes))
    return Tokenizer(folder)


def test_ids_match_transformers(tmp_path):
    tokenizer, reference = write_tekken(tmp_path), MistralConverter(str(tmp_path / "tekken.json")).converted()
    ids = tokenizer.encode(TEXTS, add_special_tokens=True)
    assert ids == [[1, *reference.encode(text).ids] for text in TEXTS]
    assert tokenizer.eos_token_ids == {2}
    assert b"".join(map(tokenizer.token_bytes, ids[-1][1:])).decode() == TEXTS[-1]


def test_an_older_file_lists_no_special_tokens(tmp_path):
    tokenizer = write_tekken(tmp_path, special_tokens=None)
    assert tokenizer.encode(["[TOOL_CALLS][TOOL_CONTENT]<SPECIAL_20>"], add_special_tokens=False) == [[9, 19, 20]]
