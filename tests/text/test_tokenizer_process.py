import shutil

import pytest

from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_process import json_from_child
from tests.text.saved_tokenizers import sentencepiece, write_folder

pytestmark = pytest.mark.fast


def test_a_child_builds_the_same_tokenizer_without_the_folder(tmp_path):
    files = {"tokenizer.json": sentencepiece(), "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}
    tokenizer = Tokenizer(write_folder(tmp_path / "model", files))
    shutil.rmtree(tmp_path / "model")
    assert json_from_child(tokenizer.files).decode() == tokenizer.backend.to_str()
