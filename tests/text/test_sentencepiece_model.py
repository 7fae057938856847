"""A folder with only `tokenizer.model` gives the ids that transformers gives for it."""

import io
import random
from functools import cache

import pytest
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer

from baton.text.tokenizer import Tokenizer
from tests.text.saved_tokenizers import write_folder

pytestmark = pytest.mark.fast

TEXTS = [
    "Hello there, it's 2024!",
    "  the weather   in Oslo \n\n cafe\u0301 \ufb01 🙂 ",
    "<s>Hello</s> there <s> the<unk>",
    "[INST] the<turn>user <turn> a<new> b <pad> <eos>",
    "",
]
TRAININGS = {
    "as Llama": {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    "as Gemma": {"byte_fallback": True, "add_dummy_prefix": False, "user_defined_symbols": ["<turn>"]},
    "with defaults": {"control_symbols": ["[INST]"], "user_defined_symbols": ["<turn>"]},
    "unigram": {"model_type": "unigram", "user_defined_symbols": ["<turn>"]},
}
SETTINGS = {
    "none": {},
    "not legacy": {"legacy": False, "add_bos_token": True, "add_eos_token": True},
    "listed": {
        "additional_special_tokens": ["<pad>"],
        "added_tokens_decoder": {
            "1": {"content": "<s>", "special": True, "normalized": True},
            "3": {"content": "<new>", "special": False, "normalized": False},
        },
    },
    "no extra tokens": {"extra_special_tokens": {}, "additional_special_tokens": [], "add_bos_token": True},
}
CLASSES = {"llama": "LlamaTokenizer", "mistral": "LlamaTokenizer", "gemma3_text": "GemmaTokenizer"}


@cache
def trained(name):
    words, chance, model = " ".join(TEXTS[:2]).split(), random.Random(0), io.BytesIO()
    lines = (" ".join(chance.choices(words, k=6)) for _ in range(50))
    options = {"model_type": "bpe", "vocab_size": 330, "hard_vocab_limit": False, "num_threads": 1, **TRAININGS[name]}
    SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, minloglevel=2, **options)
    return model.getvalue()


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("model_type", CLASSES)
@pytest.mark.parametrize("training", TRAININGS)
def test_ids_are_those_of_transformers(training, model_type, settings, tmp_path):
    config = {"tokenizer_class": CLASSES[model_type], **SETTINGS[settings]}
    write_folder(tmp_path, {"config.json": {"model_type": model_type}, "tokenizer_config.json": config})
    (tmp_path / "tokenizer.model").write_bytes(trained(training))
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    expected = [theirs.encode(text) for text in TEXTS]
    assert ours.encode(TEXTS, add_special_tokens=True) == expected
    assert ours.special_tokens == theirs.special_tokens_map
    for tokens in expected:
        for skip in (False, True):
            assert ours.decode(tokens, skip_special_tokens=skip) == theirs.decode(tokens, skip)
