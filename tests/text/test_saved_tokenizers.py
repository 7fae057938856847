"""A folder gives the ids that transformers gives for it, in whichever way it was saved."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer, ProcessorMixin

from baton.errors import SetupError
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_process import json_of, pack
from tests.text.saved_tokenizers import (
    Prompter,
    assistant,
    byte_level,
    reference_ids,
    sentencepiece,
    special,
    tool,
    user,
    write_folder,
)

pytestmark = pytest.mark.fast

TEXTS = [
    "Hello there, it's 2024!",
    " HelloThere  12345\n\n cafe\u0301 नमस्ते 🙂",
    "<s>Hello</s> there <s> the<unk>",
    "the <|endoftext|> user <new> a<extra>b <pad> <eos><mask> <|end|> there▁<PRE>",
]
CHAT = [user("Hello there"), assistant("it's 12 "), user(" the weather?")]


def template(word):
    turn = "{{ message.role }}: {{ message.content | trim }}{{ eos_token }}{{ end_token }}\n"
    return word + "{{ bos_token }}{{ tools | tojson }}{% for message in messages %}" + turn + "{% endfor %}"


def listed(content, **flags):
    return {"content": content, "lstrip": False, "normalized": False, "rstrip": False, "single_word": False, **flags}


def way(tokenizer, model_type="llama", files=None, config=None, **settings):
    return {
        "config.json": {"model_type": model_type, **(config or {})},
        "tokenizer_config.json": {"chat_template": template("config"), **settings},
        **({"tokenizer.json": tokenizer} if tokenizer else {}),
        **(files or {}),
    }


def vocab_and_merges():
    model = json.loads(byte_level().to_str())["model"]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, model["merges"])])}


def limited():
    tokenizer = byte_level()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    return tokenizer


def large():
    saved = json.loads(byte_level().to_str())
    saved["model"]["vocab"] |= {f"w{token}": token for token in range(len(saved["model"]["vocab"]), 100_001)}
    saved["pre_tokenizer"]["pretokenizers"][1]["use_regex"] = False
    return saved


BYTES, PIECES = byte_level(), sentencepiece()
LLAMA, GENERIC = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "PreTrainedTokenizerFast"}
NEXT_ID = BYTES.get_vocab_size()
DECODER = {"0": listed("<|endoftext|>", special=True, rstrip=True), str(NEXT_ID): listed("<new>", special=False)}
MAP = {"special_tokens_map.json": {"eos_token": listed("<|end|>", lstrip=True), "additional_special_tokens": ["<new>"]}}
NAMED = [{"name": name, "template": template(f"listed {name}")} for name in ("default", "tool_use")]
JINJA = {"chat_template.jinja": template("jinja")}
TOOL_USE = {"additional_chat_templates/tool_use.jinja": template("tool file")}
JSON_TEMPLATE = {"chat_template.json": {"chat_template": template("json")}}
CLASSES = ["GPT2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "LlamaTokenizerFast", "NoSuchTokenizer", None]

WAYS = {
    **{
        f"{model_type} with {name}": way(BYTES, model_type, tokenizer_class=name)
        for model_type in (
            "llama",
            "qwen2",
            "qwen3",
            "gpt2",
            "mistral",
            "deepseek_v3",
            "smolvlm",
            "phi3",
            "qwen3_5",
            "qwen3_5_text",
            "granitemoehybrid",
            "mistral3",
            "glm4_moe",
            "lfm2",
            "gemma4",
        )
        for name in CLASSES
    },
    **{
        f"{model_type} with pieces and {name}": way(PIECES, model_type, tokenizer_class=name)
        for model_type in ("llama", "mixtral", "gemma3_text")
        for name in ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "PreTrainedTokenizerFast", None)
    },
    **{
        f"legacy {legacy}, add_prefix_space {space}": way(PIECES, **LLAMA, legacy=legacy, add_prefix_space=space)
        for legacy in (True, False, None)
        for space in (True, False, None)
    },
    "normalized special tokens": way(sentencepiece(normalized=True), **GENERIC, eos_token="</s>"),
    "normalized special tokens of Llama": way(sentencepiece(normalized=True), **LLAMA),
    "a prefix space for bytes": way(BYTES, "gpt2", add_prefix_space=True),
    "a prefix space for Qwen": way(BYTES, "qwen2", add_prefix_space=True),
    "the class in config.json": way(PIECES, config=LLAMA),
    "code of its own": way(BYTES, "qwen2", auto_map={"AutoTokenizer": ["own.Own", None]}, **GENERIC),
    "add_bos_token false": way(PIECES, **LLAMA, add_bos_token=False),
    "add_eos_token": way(PIECES, **LLAMA, add_eos_token=True),
    "add_bos_token with no post-processor": way(BYTES, "gpt2", add_bos_token=True),
    "split_special_tokens": way(PIECES, **LLAMA, split_special_tokens=True),
    "truncation and padding": way(limited()),
    "added_tokens_decoder": way(BYTES, added_tokens_decoder=DECODER),
    "added_tokens_decoder for GPT-2": way(byte_level("<extra>"), "gpt2", added_tokens_decoder=DECODER),
    "added_tokens_decoder for Qwen": way(BYTES, "qwen2", added_tokens_decoder=DECODER),
    "added_tokens.json": way(BYTES, files={"added_tokens.json": {"<new>": NEXT_ID + 1, "<extra>": NEXT_ID}}),
    "added_tokens.json that is outdated": way(
        BYTES, files={"added_tokens.json": {"<extra>": NEXT_ID}}, added_tokens_decoder=DECODER
    ),
    "special_tokens_map.json": way(BYTES, files=MAP, eos_token="<|endoftext|>"),
    "special_tokens_map.json beside a list": way(BYTES, files=MAP, additional_special_tokens=["<extra>"]),
    "special_tokens_map.json that is outdated": way(BYTES, files=MAP, added_tokens_decoder=DECODER),
    "a typed token": way(BYTES, eos_token={"__type": "AddedToken", **listed("<|end|>", rstrip=True)}),
    "a named token that is not special": way(byte_level("<|end|>"), eos_token="<|end|>"),
    "new named tokens": way(BYTES, pad_token="<pad>", end_token="<|end|>", eos_token="<eos>"),
    "a default that is turned off": way(BYTES, "gpt2", bos_token=None),
    "additional_special_tokens": way(BYTES, additional_special_tokens=["<new>", "<extra>"], extra_special_tokens={}),
    "extra_special_tokens": way(BYTES, extra_special_tokens=["<extra>"], additional_special_tokens=["<new>"]),
    "named extra_special_tokens": way(BYTES, extra_special_tokens={"end_token": "<|end|>"}),
    "vocab.json for GPT-2": way(None, "gpt2", vocab_and_merges(), add_bos_token=True, add_eos_token=True),
    "vocab.json for Qwen": way(None, "qwen2", vocab_and_merges() | {"added_tokens.json": {"<new>": NEXT_ID}}),
    "a file for each version": way(
        BYTES,
        files={"tokenizer.4.0.0.json": byte_level(special("<new>"))},
        fast_tokenizer_files=["tokenizer.4.0.0.json", "tokenizer.99.0.0.json"],
    ),
    "fix_mistral_regex": way(large(), "mistral", config={"transformers_version": "4.50.0"}, fix_mistral_regex=True),
    "named templates": way(BYTES, chat_template=NAMED),
    "a damaged template that no chat uses": way(BYTES, chat_template=[*NAMED, {"name": "rag", "template": "{%"}]),
    "chat_template.jinja": way(BYTES, files=JINJA, chat_template=NAMED),
    "additional_chat_templates": way(BYTES, files=JINJA | TOOL_USE),
    "an additional default": way(BYTES, files=JINJA | {"additional_chat_templates/default.jinja": template("more")}),
    "chat_template.json of a text model": way(BYTES, files=JSON_TEMPLATE),
    "a byte-order mark and CRLF": way(
        BYTES, files={"chat_template.jinja": "\ufeff" + template("{{ 'a\n' }}\n").replace("\n", "\r\n")}
    ),
}


@pytest.mark.parametrize("name", WAYS)
def test_ids_are_those_of_transformers(name, tmp_path):
    folder = write_folder(tmp_path, WAYS[name])
    ours, theirs = Prompter(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    expected = [theirs.encode(text) for text in TEXTS]
    assert ours.tokenizer.encode(TEXTS, add_special_tokens=True) == expected
    assert ours.tokenizer.special_tokens == theirs.special_tokens_map
    for tokens in expected:
        for skip in (False, True):
            assert ours.tokenizer.decode(tokens, skip_special_tokens=skip) == theirs.decode(tokens, skip)
    assert ours.ids(CHAT) == reference_ids(theirs, CHAT)
    for messages, fields in ((CHAT, {"tools": [tool()]}), (CHAT[:2], {"continue_final_message": True})):
        assert ours.ids(messages, **fields) == reference_ids(theirs, messages, **fields)
    copy = tokenizers.Tokenizer.from_str(json_of(pack(ours.tokenizer.files)))
    assert copy.encode(TEXTS[1]).ids == expected[1]


@pytest.mark.parametrize("files", [JSON_TEMPLATE, JINJA, JINJA | JSON_TEMPLATE], ids=" ".join)
def test_a_model_with_images_has_its_processors_template(files, tmp_path):
    files = files | {"preprocessor_config.json": {}}
    folder = write_folder(tmp_path, way(BYTES, "idefics3", files, {"vision_config": {}}))
    assert ChatTemplate(Tokenizer(folder)).source == ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]


def test_json_files_may_have_a_byte_order_mark(tmp_path):
    files = {"tokenizer.json": "\ufeff" + BYTES.to_str(), "tokenizer_config.json": '\ufeff{"eos_token": "<|end|>"}'}
    assert Tokenizer(write_folder(tmp_path, files)).eos_token_ids == {NEXT_ID}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, "has no tokenizer.json.*--tokenizer-path"),
        ({"tiktoken.model": ""}, "only as tiktoken.model.*save_pretrained"),
        ({"tekken.json": "{}"}, "cannot read .*tekken.json"),
        ({"tokenizer.model": ""}, "tokenizer.model: it has no pieces"),
        ({"tokenizer.model": "IQ== 0"}, "cannot read .*tokenizer.model"),
        (way(None, "gpt2", {"vocab.json": {}}), "merges.txt"),
        (way(BYTES, files={"added_tokens.json": "[]"}), "added_tokens.json"),
        (way(BYTES, added_tokens_decoder={"1": 2}), "tokenizer_config.json"),
    ],
)
def test_what_cannot_be_read_is_named(files, reason, tmp_path):
    with pytest.raises(SetupError, match=reason):
        Tokenizer(write_folder(tmp_path, files))


def test_the_digest_follows_what_decides_the_ids(tmp_path):
    def digest(name, tokenizer=PIECES, **settings):
        return Tokenizer(write_folder(tmp_path / name, way(tokenizer, **LLAMA, **settings))).digest

    assert digest("one") == digest("moved", model_max_length=7)
    assert len({digest("a"), digest("b", legacy=True), digest("c", eos_token="<s>"), digest("d", BYTES)}) == 4
