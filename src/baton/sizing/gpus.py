"""The NVIDIA GPUs that this process may use, found without PyTorch.

The driver itself is asked, so CUDA_VISIBLE_DEVICES, MIG and the order of the cards mean what they will to PyTorch.
A child process does the asking, since a process that has started the driver holds on to it and cannot fork.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.errors import SetupError

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # Linux, and WSL
_DRIVER_TIMEOUT_S = 120.0
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@dataclass(frozen=True)
class Gpu:
    name: str
    generation: int  # the major part of its compute capability
    total_bytes: int


@dataclass(frozen=True)
class GpuSupport:
    """What decides whether a host can serve on GPUs. CUDA versions are major versions."""

    gpus: tuple[Gpu, ...] = ()
    driver_cuda: int = 0
    driver_fault: str | None = None
    has_torch: bool = False
    torch_cuda: int | None = None  # None in a build for CPUs
    has_triton: bool = False


def find_gpu_support() -> GpuSupport:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not any(Path(file).exists() for file in _DRIVER_FILES):
        return GpuSupport()
    try:
        found = _ask_driver(())
    except SetupError as error:
        return GpuSupport(driver_fault=str(error))
    torch = find_spec("torch")
    return GpuSupport(
        gpus=tuple(Gpu(*each) for each in found["gpus"]),
        driver_cuda=found["cuda"],
        has_torch=torch is not None,
        torch_cuda=cuda_of_build(Path(torch.origin).with_name("version.py")) if torch and torch.origin else None,
        has_triton=find_spec("triton") is not None,
    )


def cuda_of_build(version_file: Path) -> int | None:
    text = version_file.read_text() if version_file.exists() else ""
    found = re.search(r"""^cuda\b[^=\n]*= *['"](\d+)""", text, re.MULTILINE)
    return int(found[1]) if found else None


def measure_memory(indices: Sequence[int]) -> list[tuple[int, int]]:
    """The free and the total bytes of each of these GPUs, measured after creating a CUDA context on it."""
    return [(free_bytes, total_bytes) for free_bytes, total_bytes in _ask_driver(indices)["memory"]]


def _ask_driver(indices: Sequence[int]) -> Any:
    command = [sys.executable, "-P", "-m", __name__, *map(str, indices)]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DRIVER_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SetupError(f"NVIDIA's driver did not answer in {_DRIVER_TIMEOUT_S:.0f} s; check `nvidia-smi`") from None
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise SetupError(f"NVIDIA's driver failed ({cause}); check `nvidia-smi`")
    return json.loads(child.stdout)


def _read_driver(indices: Sequence[int]) -> dict[str, object]:
    """Runs in the child process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # WSL has the device file even without an NVIDIA GPU
        return {"cuda": 0, "gpus": [], "memory": []}
    if driver.cuInit(0) == _NO_DEVICE:
        return {"cuda": 0, "gpus": [], "memory": []}

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            sys.exit(f"{function} gave CUDA error {status}")

    def number(function: str, *arguments: object, kind: Any = ctypes.c_int) -> int:
        call(function, ctypes.byref(result := kind()), *arguments)
        return int(result.value)

    def describe(device: int) -> tuple[str, int, int]:
        call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        generation = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        return name.value.decode(), generation, number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)

    def memory(device: int) -> tuple[int, int]:
        call("cuCtxSetCurrent", ctypes.c_void_p(number("cuDevicePrimaryCtxRetain", device, kind=ctypes.c_void_p)))
        total = ctypes.c_size_t()
        return number("cuMemGetInfo_v2", ctypes.byref(total), kind=ctypes.c_size_t), total.value

    call("cuInit", 0)
    devices = [number("cuDeviceGet", index) for index in range(number("cuDeviceGetCount"))]
    return {
        "cuda": number("cuDriverGetVersion") // 1000,
        "gpus": list(map(describe, devices)),
        "memory": [memory(devices[index]) for index in indices],
    }


if __name__ == "__main__":
    print(json.dumps(_read_driver(list(map(int, sys.argv[1:])))))
