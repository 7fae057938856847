"""The backend's own tests, on a build for Arm."""

import os
import shutil
import sys
from pathlib import Path
from zlib import crc32

import pytest

from baton.checkpoint.hub import find_folder
from tests.servers import REAL_MODEL, together
from tests.system.building import IN_SPARE_TIME, build, run, run_backend_tests

ARM_CACHE = Path.home() / ".cache/baton/arm64"
ARM_DEBS = ["python3-minimal", "libpython3-stdlib", "libpython3-dev", "libstdc++6", "libgomp1"]
ARM_TORCH = "torch==2.9.1"  # later wheels for Arm bring CUDA with them
ARM_WHEELS = [
    "numpy",
    "ml_dtypes!=0.7.0",
    "msgspec",
    "safetensors",
    "xxhash",
    "gguf",
    "pytest",
    "pytest-timeout",
    "sympy",
]

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(3000)]


def arm_python():
    """Debian's Python for Arm and the tests' wheels, unpacked into a cache. Returns the root and the version."""
    root, state, done = ARM_CACHE / "root", ARM_CACHE / "apt", ARM_CACHE / f"version-{crc32(repr(ARM_WHEELS).encode())}"
    if not done.exists():
        shutil.rmtree(ARM_CACHE, ignore_errors=True)
        for folder in (root, state / "lists/partial", state / "archives/partial"):
            folder.mkdir(parents=True)
        (state / "status").touch()
        settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State::status={state}/status"]
        settings += [f"Dir::State={state}", f"Dir::Cache={state}", "Debug::NoLocking=1"]
        apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *ARM_DEBS)
        for package in (state / "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", package, root)
        version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
        platforms = [f"--platform={name}_aarch64" for name in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
        target = ["--only-binary=:all:", f"--python-version={version}", f"--target={ARM_CACHE / 'site'}", *platforms]
        run(sys.executable, "-m", "pip", "install", "--quiet", *target, *ARM_WHEELS, "typing_extensions")
        run(sys.executable, "-m", "pip", "install", "--quiet", *target, "--no-deps", ARM_TORCH)  # pip would pick x86's
        done.write_text(version)
    return root, done.read_text()


def test_on_arm_under_qemu(tmp_path):
    root, version = arm_python()
    build(
        tmp_path,
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        f"Python_INCLUDE_DIR={root}/usr/include/python{version}",
        f"CMAKE_CXX_FLAGS=-idirafter {root}/usr/include",
    )
    paths = [tmp_path, ARM_CACHE / "site"]

    def python(processor):
        return [*IN_SPARE_TIME, "qemu-aarch64", "-cpu", processor, "-L", root, root / "usr/bin/python3"]

    for processor, best in (("neoverse-n1", "neon_dotprod"), ("cortex-a72", "neon")):
        check = f"from baton.backends.cpu import _native as n; assert next(iter(n.instruction_sets())) == {best!r}"
        run(*python(processor), "-S", "-c", check, env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))})
    tests = [f"tests/backends/test_{name}.py" for name in ("golden", "arithmetic", "ops", "state_ops", "sampler")]
    tests.append("tests/backends/test_formats.py::test_the_largest_codes_and_inputs_overflow_no_sum")
    # One for each core. On Arm, `portable` has a multiply-add of its own.
    halves = ["neon_dotprod or (portable and golden and not smollm2)", "neon and not neon_dotprod"]
    model = {"GOLDEN_MODEL_PATH": str(find_folder(REAL_MODEL))}
    together(lambda half: run_backend_tests(python("neoverse-n1"), paths, [*tests, "-k", half], **model), halves)
