"""Turns a GGUF file's metadata into the settings of `config.json` and `generation_config.json`."""

from baton.checkpoint.gguf.architectures import ARCHITECTURES
from baton.checkpoint.gguf.header import Header
from baton.checkpoint.gguf.keys import ModelKeys
from baton.errors import SetupError
from baton.models.config import HFConfig
from baton.ops.protocol import Pooling

_POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "cls", 3: "last"}
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
# Many files name only one of the tokens that end an answer, and llama.cpp finds the others by their spelling.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<EOT>", "<|EOT|>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
}


def model_config(header: Header) -> HFConfig:
    metadata = header.metadata.unrecorded
    metadata.choice("general.type", "model")
    architecture = metadata.with_defaults(**{"general.architecture": ""}).choice("general.architecture", *ARCHITECTURES)
    file = ModelKeys(header, architecture)
    if "token_embd.weight" not in file.tensors:
        raise SetupError(f"{metadata.source} lacks the tensor token_embd.weight, so it is not a whole model.")
    if any(name.startswith("v.") for name in file.tensors):  # such files also leave out settings of the text model
        raise SetupError(
            f"{metadata.source} has an image encoder in it, as Ollama's own conversions do. "
            "Use a file from llama.cpp's converter."
        )
    file.choice("attention.causal", True)
    blocks = file.size("block_count", most=len(file.tensors))
    values = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": blocks - file.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": file.size("attention.head_count"),
        "max_position_embeddings": file.count("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "eos_token_id": _stop_tokens(metadata),
    }
    return HFConfig(values | ARCHITECTURES[architecture](file, values), metadata.source)


def pooling(header: Header) -> Pooling | None:
    """The converter sets this for an embedding model, from its sentence-transformers files."""
    file = ModelKeys(header, header.metadata.values["general.architecture"])
    return _POOLINGS[file.choice("pooling_type", *_POOLINGS)]


def generation_config(header: Header) -> HFConfig:
    values = {name: header.metadata.values.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return HFConfig(values, header.metadata.source)


def _stop_tokens(metadata: HFConfig) -> list[int]:
    named = [token for name in ("eos", "eot", "eom") for token in metadata.token_ids(f"tokenizer.ggml.{name}_token_id")]
    spellings = metadata.values.get("tokenizer.ggml.tokens")
    listed = enumerate(spellings) if isinstance(spellings, list) else ()
    found = {spelling: token for token, spelling in listed if spelling in END_TOKENS}
    if "<|return|>" in found:  # in gpt-oss's format, this ends only one message of an answer
        found.pop("<|end|>", None)
    return named + list(found.values())
