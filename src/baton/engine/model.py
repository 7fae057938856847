"""Everything that a worker loads before it can serve."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from baton.backends import load_runner
from baton.backends.runner import Runner, RunnerOptions
from baton.config import EngineConfig
from baton.engine.sizing import Sizes, work_out_sizes
from baton.fingerprint import Fingerprint
from baton.models.checkpoint import Checkpoint, open_checkpoint
from baton.text.grammar import GrammarCompiler
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from baton.text.tool_formats import ToolFormat, find_tool_format

_HANDOFF_PROTOCOL = 3


@dataclass(frozen=True)
class LoadedModel:
    config: EngineConfig
    checkpoint: Checkpoint
    sizes: Sizes
    runner: Runner
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: GrammarCompiler
    tool_format: ToolFormat
    stop_token_ids: frozenset[int]
    weight_version: str = "default"

    @property
    def fingerprint(self) -> Fingerprint:
        """Coarsest first, so that the first difference is the one worth naming."""
        return {
            "handoff protocol": _HANDOFF_PROTOCOL,
            "model architecture": self.checkpoint.architecture,
            **{f"model {name}": value for name, value in self.checkpoint.shape.items()},
            "weights": self.runner.weights_id,
            "quantization": self.config.quantization or "none",
            "kv_cache_dtype": self.sizes.layout.dtype,
            "mamba_ssm_dtype": self.sizes.layout.recurrent_dtype,
            "page_size": self.sizes.layout.page_size,
        }


def load_model(config: EngineConfig, *, memory_is_allotted: bool = False, shares_pool: bool = False) -> LoadedModel:
    checkpoint = open_checkpoint(config.model_path)
    sizes = work_out_sizes(config, checkpoint, memory_is_allotted=memory_is_allotted)
    max_rows = sizes.chunk_tokens + sizes.max_running_requests
    options = RunnerOptions(
        sizes.layout,
        sizes.pool.page_count,
        max_rows,
        sizes.threads,
        config.quantization,
        shares_pool,
        sizes.pool.tail_count,
    )
    with ThreadPoolExecutor(1) as beside:
        runner = beside.submit(load_runner, config.backend, checkpoint, options)
        tokenizer = Tokenizer(checkpoint.folder)
        template = ChatTemplate(checkpoint.folder, tokenizer)
    stop_token_ids = checkpoint.stop_token_ids | tokenizer.eos_token_ids
    grammars = GrammarCompiler(tokenizer, checkpoint.vocab_size, stop_token_ids)
    tool_format = find_tool_format(config.tool_call_parser, template.source)
    return LoadedModel(
        config, checkpoint, sizes, runner.result(), tokenizer, template, grammars, tool_format, stop_token_ids
    )
