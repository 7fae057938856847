"""Tiny tokenizers of the two usual kinds, folders that hold them, and a chat's ids from Baton and from transformers."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from baton.api.call import CallContext
from baton.api.chat.prompt import chat_prompt
from baton.api.openai.chat import conversation_of
from baton.api.openai.chat_body import ChatBody
from baton.text import tokenizer as baton_tokenizer
from baton.text.chat.chat_format import ChatFormat
from baton.text.template import ChatTemplate

_CORPUS = ["Hello there, it's 2024! The user asks the system:\n\n  what is the weather in Oslo? café 12 345 HelloThere"]


@cache
def _trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>"]
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        alphabet, special = [], ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=360, initial_alphabet=alphabet, special_tokens=special, max_token_length=4, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def byte_level(*added):
    tokenizer = Tokenizer(models.BPE(*_trained("bytes")))
    split = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(split), decoders.ByteLevel()
    tokenizer.add_tokens([special("<|endoftext|>"), *added])
    return tokenizer


def sentencepiece(*added, normalized=False):
    """As older versions converted one: a normalizer puts a space before each piece of text."""
    tokenizer = Tokenizer(models.BPE(*_trained("pieces"), unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([*(special(each, normalized=normalized) for each in ("<unk>", "<s>", "</s>")), *added])
    return tokenizer


def special(content, **flags):
    return AddedToken(content, special=True, **flags)


def write_folder(folder, files):
    """Each file is given as a text, a tokenizer or a JSON value."""
    for name, content in {"config.json": {"model_type": "llama"}, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content.to_str() if isinstance(content, Tokenizer) else content
        (folder / name).write_bytes((text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)).encode())
    return folder


class Prompter:
    """What a worker has of a model, as far as a chat's prompt needs it."""

    def __init__(self, folder, given_template=None, **parsers):
        self.tokenizer = baton_tokenizer.Tokenizer(folder, given_template)
        template = ChatTemplate(self.tokenizer)
        self.chat_format = ChatFormat(template, self.tokenizer, self.tokenizer.eos_token_ids, **parsers)
        self._model = SimpleNamespace(
            tokenizer=self.tokenizer,
            template=template,
            chat_format=self.chat_format,
            checkpoint=SimpleNamespace(vision=None),
            sizes=SimpleNamespace(context_length=2**20),
        )

    async def prompt(self, messages, **fields):
        body = msgspec.convert({"model": "any", "messages": messages, **fields}, ChatBody)
        call = CallContext(self._model, None, "id")
        return (await chat_prompt(conversation_of(body, call), call)).multimodal.tokens

    def ids(self, messages, **fields):
        return asyncio.run(self.prompt(messages, **fields))

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.ids(messages, **fields))


def reference_ids(reference, messages, chat_template_kwargs=None, **fields):
    options = {"add_generation_prompt": not fields.get("continue_final_message"), **(chat_template_kwargs or {})}
    return reference.apply_chat_template(messages, **fields, **options)["input_ids"]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(name="weather", description="", **properties):
    function = {"name": name, "description": description, "parameters": {"properties": properties}}
    return {"type": "function", "function": function}


def tool_call(arguments, call_id="1"):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
