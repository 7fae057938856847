"""All that a worker's leader knows of its model. The weights are with the ranks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.engine.disagg.link import PROTOCOL_VERSION
from baton.http.fingerprint import Fingerprint
from baton.images.preprocessor import ImagePreprocessor
from baton.sizing.sizes import Sizes
from baton.text.grammar import GrammarCompiler
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from baton.text.tool_formats import ToolFormat, find_tool_format


@dataclass
class LoadedAdapter:
    name: str
    path: str
    number: int  # under which the ranks have it
    digest: bytes  # of its content
    calls: int = 0  # that use it now

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1


@dataclass
class LoadedModel:
    config: EngineConfig
    checkpoint: Checkpoint
    sizes: Sizes
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: GrammarCompiler
    tool_format: ToolFormat
    stop_token_ids: frozenset[int]
    weight_version: str = "default"
    weights_path: str | None = field(init=False)  # of the checkpoint that has just these weights, if one has
    adapters: dict[str, LoadedAdapter] = field(default_factory=dict)  # those that a new request may name
    pictures: ImagePreprocessor = field(default_factory=ImagePreprocessor)

    def __post_init__(self) -> None:
        self.weights_path = None if self.checkpoint.is_dummy else self.config.model_path

    def stored_id(self, weights_id: str) -> str:
        """All of the model that a stored page's values depend on."""
        shape = [f"{name} {value}" for name, value in sorted(self.checkpoint.shape.items())]
        return "\n".join([self.checkpoint.architecture, *shape, weights_id, self.config.quantization or "w16"])

    def fingerprint(self, weights_id: str) -> Fingerprint:
        """Coarsest first, so that the first difference is the one worth naming."""
        return {
            "handoff protocol": PROTOCOL_VERSION,
            "model architecture": self.checkpoint.architecture,
            **{f"model {name}": value for name, value in self.checkpoint.shape.items()},
            "weights": weights_id,
            "tokenizer": self.tokenizer.digest,
            "chat template": self.template.digest,
            "stop tokens": str(sorted(self.stop_token_ids)),
            "generation defaults": json.dumps(self.checkpoint.generation_defaults, sort_keys=True),
            "quantization": self.config.quantization or "none",
            "kv_cache_dtype": self.sizes.layout.dtype,
            "mamba_ssm_dtype": self.sizes.layout.recurrent_dtype,
            "page_size": self.sizes.layout.page_size,
        }


def load_model(config: EngineConfig, checkpoint: Checkpoint, sizes: Sizes) -> LoadedModel:
    tokenizer = Tokenizer(checkpoint.folder)
    template = ChatTemplate(tokenizer)
    stop_token_ids = checkpoint.stop_token_ids | {
        each for each in tokenizer.eos_token_ids if each < checkpoint.vocab_size
    }
    grammars = GrammarCompiler(tokenizer, checkpoint.vocab_size, stop_token_ids)
    tool_format = find_tool_format(config.tool_call_parser, template.source)
    return LoadedModel(config, checkpoint, sizes, tokenizer, template, grammars, tool_format, stop_token_ids)
