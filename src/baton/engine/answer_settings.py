"""What a worker's answers depend on beyond its KV fingerprint. A router serves only from workers that agree on it."""

import json
from hashlib import sha256

from baton.engine.model import LoadedModel
from baton.fingerprint import Fingerprint

_DIGEST_CHARS = 16


def answer_settings(model: LoadedModel) -> Fingerprint:
    """Taken from what was loaded and not from the files, so a model that is saved again stays the same."""
    tokenizer, defaults = model.tokenizer, model.checkpoint.generation_defaults
    return {
        "tokenizer": _digest(tokenizer.to_json()),
        "chat template": _digest(model.template.source + json.dumps(tokenizer.special_tokens, sort_keys=True)),
        "tool_call_parser": model.config.tool_call_parser or "auto",
        "stop token ids": str(sorted(model.stop_token_ids)),
        **{f"default {name}": value for name, value in defaults.items()},
    }


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_CHARS]
