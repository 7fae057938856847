"""Backends run a model's ops. Each is imported only when asked for, so `cpu` needs no PyTorch."""

from importlib.util import find_spec
from typing import Literal

from baton.backends.runner import Runner, RunnerOptions
from baton.backends.vision_runner import VisionRunner
from baton.errors import SetupError
from baton.ops.protocol import Model
from baton.ops.vision import vision_of
from baton.ops.weights import WeightReader
from baton.runtime.garbage import collection_paused

__all__ = ["Runner", "RunnerOptions", "load_runner"]


def load_runner(backend: Literal["cpu", "torch"], model: Model, reader: WeightReader, options: RunnerOptions) -> Runner:
    """Read the model's weights and start the backend's threads."""
    if vision := vision_of(model):
        return VisionRunner(model, vision, options, lambda part, its_options: _load(backend, part, reader, its_options))
    return _load(backend, model, reader, options)


def _load(backend: Literal["cpu", "torch"], model: Model, reader: WeightReader, options: RunnerOptions) -> Runner:
    if backend == "cpu":
        from baton.backends.cpu.runner import CpuRunner

        return CpuRunner(model, reader, options)
    if find_spec("torch") is None:
        raise SetupError('The torch backend needs PyTorch. In a clone of Baton, run: pip install ".[torch]"')
    with collection_paused():
        from baton.backends.torch.runner import TorchRunner

    return TorchRunner(model, reader, options)
