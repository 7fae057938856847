"""One prompt's log probabilities, from a runner and from float32 transformers."""

import json
import random
from contextlib import ExitStack, closing

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from baton.backends import RunnerOptions, load_runner
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.layout import PageLayout
from baton.ops.trace import weights_of
from tests.backends.driving import read_logprobs, requested_logprobs, run

BACKENDS = ["cpu", "torch"]
VOCAB_SIZE = 211
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=150)
TIGHT = 1e-4  # with float32 KV, where only the order of sums differs
INT8_INPUTS_MEDIAN_LIMIT, INT8_INPUTS_TAIL_LIMIT, INT8_INPUTS_TIE = 0.1, 0.75, 0.1

_CHUNKS = [(0, 100), (100, 148), (148, 149), (149, 150)]
_PAGES = range(10)


def baton_logprobs(backend, folder, kv_dtype="float32", quantization=None, context_tokens=None):
    checkpoint = open_checkpoint(str(folder), context_tokens=context_tokens)
    layout = PageLayout(checkpoint.layer_states, 16, kv_dtype)
    options = RunnerOptions(layout, len(_PAGES), 128, 1, quantization, state_count=len(_PAGES))
    plans = [
        StepPlan(
            (Segment(start, TOKENS[start:end], _PAGES, state_pages=_PAGES[::-1]),),
            read_logprobs(range(end - start), range(VOCAB_SIZE)),
        )
        for start, end in _CHUNKS
    ]
    with closing(load_runner(backend, checkpoint.model, checkpoint.reader(), options)) as runner:
        return requested_logprobs(run(runner, *plans))


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def round_matrices(model):
    """To float16, as the cpu backend keeps those of a float32 checkpoint."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.copy_(parameter.half())
    return model


def reference_logprobs(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1).numpy()


def assert_near(found, expected, limit=TIGHT):
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights_id(folder):
    checkpoint = open_checkpoint(str(folder))
    reader = checkpoint.reader()
    for weight in weights_of(checkpoint.model):
        reader.read(weight)
    return reader.digest()


def near_tied_tokens(model, margin):
    """A mask of the tokens that some MoE layer would route to other experts if one logit were higher by `margin`."""
    is_tied = torch.zeros(len(TOKENS), dtype=torch.bool)

    def nudge_each_logit(router, inputs, outputs):
        if not hasattr(router, "weight"):  # Gemma 4's normalizes its input, and gives its probabilities
            best = outputs[0].log().topk(outputs[-1].shape[1] + 1).values
            is_tied.logical_or_(best[:, -2] - best[:, -1] < margin)
            return
        chosen = outputs[-1].sort().values
        for direction in torch.linalg.pinv(router.weight).T:  # each raises one expert's logit by 1, and no other
            nudged = router.forward(inputs[0] + margin * direction, *inputs[1:])[-1].sort().values
            is_tied.logical_or_((nudged != chosen).any(dim=1))

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(nudge_each_logit))
        reference_logprobs(model)
    return is_tied.numpy()


def assert_near_with_int8_inputs(found, model):
    """For quantized weights, against their exact values. Rounding the inputs may also swap near-tied experts."""
    errors, is_tied = np.abs(found - reference_logprobs(model)), near_tied_tokens(model, INT8_INPUTS_TIE)
    assert 1e-4 < np.median(errors) < INT8_INPUTS_MEDIAN_LIMIT
    assert np.quantile(errors[~is_tied], 0.99 if is_tied.any() else 1) < INT8_INPUTS_TAIL_LIMIT
