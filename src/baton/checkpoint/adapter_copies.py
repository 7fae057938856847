"""The base model's tensors that PEFT saves beside an adapter's, such as the whole `lm_head` when it is a target."""

import re
from collections.abc import Mapping

import numpy as np

from baton.checkpoint.names import canonical_name, normalize_names
from baton.checkpoint.stored import PLAIN_DTYPES, StoredTensor
from baton.checkpoint.tensors import DenseTensor, Tensor
from baton.errors import SetupError
from baton.models.decoder import LM_HEAD, Decoder
from baton.ops.trace import weights_of

_FROZEN = ".base_layer."  # the matrix under a LoRA, which training leaves as it is
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_COMPARED_VALUES = 2**20


def is_copy_of_base(saved: StoredTensor, model: Decoder, tensors: Mapping[str, Tensor]) -> bool:
    """False if it is no tensor of the model. PEFT loads a copy over the original, so one that differs is refused."""
    if ".lora_" in saved.name or saved.dtype not in PLAIN_DTYPES:
        return False
    weights = {weight.name: weight for weight in weights_of(model)} | {LM_HEAD: model.head}
    name, _ = next(normalize_names([saved._replace(name=_WRAPPERS.sub("", saved.name))], model.names), ("", saved))
    if (weight := weights.get(canonical_name(name, weights))) is None:
        return False
    if saved.shape != weight.stored_shape:
        cause = f"has the shape {list(saved.shape)}, and the model's has {list(weight.stored_shape)}"
    elif not isinstance(base := tensors.get(weight.name), DenseTensor):  # rounded, so it cannot be compared
        if _FROZEN in saved.name:
            return True
        cause = "may have been trained, which a quantized model cannot show"
    elif _have_equal_values(saved, base):
        return True
    else:
        cause = "differs from the model's"
    raise SetupError(
        f"In {saved.path}, {saved.name!r:.200} {cause}. "
        "Serve the model that the adapter was trained on, or merge the adapter into it."
    )


def _have_equal_values(saved: StoredTensor, base: DenseTensor) -> bool:
    """Either side may have been rounded to its own type."""
    ours, theirs = base.values().reshape(-1), saved.map().reshape(-1)
    for start in range(0, len(ours), _COMPARED_VALUES):
        one, other = ours[start : start + _COMPARED_VALUES], theirs[start : start + _COMPARED_VALUES]
        as_saved = one.astype(np.float32).astype(other.dtype) == other
        if not (as_saved | (other.astype(np.float32).astype(one.dtype) == one)).all():
            return False
    return True
