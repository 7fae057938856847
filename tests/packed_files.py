"""Rewrites a tiny checkpoint's projections as GPTQ or AWQ stores them. It needs no PyTorch, for qemu's sake."""

import json
import math
import re
import shutil

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf_files import noise

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack_words(numbers, bits):
    """Each row as a little-endian stream of bits, in 32-bit words."""
    stream = (numbers[:, :, None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(numbers), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def write_packed(folder, target, method, bits=4, group_size=32, **settings):
    """Writes random codes into `target`. The folder's weights become their values, in float32."""
    weights, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in weights.items():
        if not re.search(r"(_proj\w*|\.w[123])\.weight", name):
            packed[name], weights[name] = weight, weight.astype(np.float32)
            continue
        (outputs, inputs), module = weight.shape, name.removesuffix("weight")
        groups = np.arange(inputs) // (group_size if group_size > 0 else inputs)
        if settings.get("desc_act"):
            groups = groups[np.argsort(noise(name + "order", inputs), kind="stable")]
        codes = noise(name, inputs, outputs).astype(int) % 2**bits
        zeros = 2 ** (bits - 1) - noise(name + "zeros", groups.max() + 1, outputs).astype(int) % 2
        scales = ((5 + noise(name + "scales", *zeros.shape) / 128) / 2**bits / math.sqrt(inputs)).astype(np.float16)
        weights[name] = np.ascontiguousarray((scales[groups] * (codes - zeros[groups]).astype(np.float32)).T)
        if method == "awq":
            interleaved = (
                each.reshape(len(each), -1, 8)[:, :, _AWQ_ORDER].reshape(each.shape) for each in (codes, zeros)
            )
            stored = dict(zip(["qweight", "qzeros"], (pack_words(each, 4) for each in interleaved), strict=True))
        else:
            stored_zeros = pack_words(zeros - (settings.get("checkpoint_format") != "gptq_v2"), bits)
            stored = {"qweight": pack_words(codes.T, bits).T, "qzeros": stored_zeros, "g_idx": groups.astype(np.int32)}
        packed |= {module + leaf: np.ascontiguousarray(each) for leaf, each in (stored | {"scales": scales}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    save_file(packed, shutil.copytree(folder, target) / "model.safetensors")
    quantization = {"quant_method": method, "bits": bits, "group_size": group_size, **settings}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (target / "config.json").write_text(json.dumps(config))
    return target
