"""The bytes and operations that a token needs, and the time that an engine takes for it."""

import json
import random
import time
from math import prod

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from baton.backends.cpu.recorder import Recorder
from baton.layout import AttentionState, LatentState, PageLayout, PoolLayout

VOCAB_SIZE = 8192
WEIGHT_BYTES = 2


def write_dummy_model(folder, config):
    """For `--load-format dummy`, with a made-up tokenizer."""
    (folder / "config.json").write_text(json.dumps(config))
    words = {str(token): token for token in range(config["vocab_size"])}
    Tokenizer(WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


def token_costs(model, context_tokens):
    """The bytes that a token of an answer reads, and the operations that one of a prompt takes, at this context.

    Only a prompt's last token goes through the last layer's second half and the head, so those are left out.
    """
    layout, calls = PageLayout(model.layer_states, 1, "float16"), []
    model.forward(Recorder(PoolLayout(layout, 1, 1), calls))
    read_bytes = flops = 0
    for call in calls:
        if call.op.endswith("linear"):
            rows, matrix = call.arguments[0].buffer, call.matrices[0]
            weights = rows.copies * sum(prod(part.shape) for part in matrix.parts)
            read_bytes += WEIGHT_BYTES * weights
            flops += 0 if rows.per_sample_row else 2 * weights
    mixing = [call for call in calls if call.op in ("attend", "scan")]
    for state, call in zip(model.layer_states, mixing, strict=True):
        width = call.arguments[-1].width
        state_bytes = state.heads * layout.head_bytes(state)
        if isinstance(state, AttentionState | LatentState):
            rotary_width = width // state.rank * state.rotary_dim if isinstance(state, LatentState) else 0
            seen_tokens = min(context_tokens, getattr(state, "window", None) or context_tokens)
            read_bytes += seen_tokens * state_bytes
            flops += seen_tokens * 2 * (2 * width + rotary_width)
        else:
            read_bytes += state_bytes
            passes = 3 if call.arguments[1] else 2  # writing and answering, and for the delta rule recalling
            flops += passes * 2 * state.key_dim * width
    return read_bytes, flops


def generate_s(engine, prompt_tokens, new_tokens):
    """The seconds to the first token, and from there to the last."""
    prompt = random.choices(range(VOCAB_SIZE), k=prompt_tokens)
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
    started = time.perf_counter()
    times = [time.perf_counter() for _ in engine.generate(input_ids=prompt, sampling_params=sampling, stream=True)]
    return times[0] - started, times[-1] - times[0]
