"""The served model apart from its weights, which the ranks hold: tokenizer, template, grammars and LoRA adapters."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.engine.disagg.link import PROTOCOL_VERSION
from baton.http.fingerprint import Fingerprint
from baton.images.preprocessor import ImagePreprocessor
from baton.runtime.notifier import Notifier
from baton.sizing.model_files import generates, load_tokenizer
from baton.sizing.sizes import Sizes
from baton.text.chat.chat_format import ChatFormat
from baton.text.grammar import GrammarCompiler
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer


@dataclass
class LoadedAdapter:
    name: str
    path: str
    number: int  # its id on the ranks
    digest: bytes  # of its content
    calls: int = 0  # that use it now
    _call_ended: Notifier = field(default_factory=Notifier)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            self._call_ended.notify()

    async def until_unused(self) -> None:
        await self._call_ended.wait_until(lambda: not self.calls)


@dataclass
class LoadedModel:
    config: EngineConfig
    checkpoint: Checkpoint
    sizes: Sizes
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: GrammarCompiler
    chat_format: ChatFormat
    stop_token_ids: frozenset[int]
    weight_version: str = "default"
    weights_path: str | None = field(init=False)  # of a checkpoint with exactly the served weights, if any
    adapters: dict[str, LoadedAdapter] = field(default_factory=dict)  # those that a new request may name
    image_preprocessor: ImagePreprocessor = field(default_factory=ImagePreprocessor)

    def __post_init__(self) -> None:
        self.weights_path = None if self.checkpoint.is_dummy else self.config.model_path

    @property
    def generates(self) -> bool:
        return generates(self.config, self.checkpoint)

    def stored_id(self, weights_id: str) -> str:
        """Everything about the model that a stored KV page depends on. It is hashed into the page's key."""
        shape = [f"{name} {value}" for name, value in sorted(self.checkpoint.shape.items())]
        return "\n".join([self.checkpoint.architecture, *shape, weights_id, self.config.quantization or "w16"])

    def fingerprint(self, weights_id: str) -> Fingerprint:
        """What two workers must share to pair. The coarsest fields come first, since errors name the first mismatch."""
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
            "draft head (--speculative-algorithm NEXTN)": self.checkpoint.model.draft_head is not None,
        }


def load_model(config: EngineConfig, checkpoint: Checkpoint, sizes: Sizes, on_masks: Callable[[], None]) -> LoadedModel:
    tokenizer = load_tokenizer(config, checkpoint.path)
    template = ChatTemplate(tokenizer)
    stop_token_ids = checkpoint.stop_token_ids | {
        each for each in tokenizer.eos_token_ids if each < checkpoint.vocab_size
    }
    grammars = GrammarCompiler(tokenizer, checkpoint.vocab_size, stop_token_ids, on_masks)
    parsers = config.tool_call_parser, config.reasoning_parser
    chat_format = ChatFormat(template, tokenizer, stop_token_ids, *parsers, reads_images=checkpoint.vision is not None)
    return LoadedModel(config, checkpoint, sizes, tokenizer, template, grammars, chat_format, stop_token_ids)
