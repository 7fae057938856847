"""A tiny random model with a tokenizer in Llama 2's style: BOS, a leading space, and bytes for unknown characters."""

import json
from string import ascii_letters, digits, punctuation

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.checkpoints import write_weights

MERGES = [("▁", "T"), ("▁T", "h"), ("▁Th", "e"), ("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁", "▁")]
LONG_PIECE = "-" * 64
SPECIAL = ["<unk>", "<s>", "</s>"]
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *f"▁{ascii_letters}{digits}{punctuation}"]
VOCABULARY = {piece: token for token, piece in enumerate([*PIECES, *map("".join, MERGES), LONG_PIECE])}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if thinks %}<think>{% endif %}{% endif %}"
)


def write_tokenizer(folder, normalizer=None):
    tokenizer = Tokenizer(models.BPE(VOCABULARY, MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


def write_model(folder):
    return write_tokenizer(write_weights("llama", folder, vocab_size=len(VOCABULARY)))
