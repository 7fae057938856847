"""The backend's own tests, on builds that the installed one is not: for Arm, and with sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import nanobind
import pytest

from baton.checkpoint.hub import find_folder
from tests.servers import REAL_MODEL, together

ROOT = Path(__file__).parents[2]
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
TINY_ONLY = ["-k", "not smollm2 and not real_weights"]  # real weights reach no other code, and would take minutes

pytestmark = [pytest.mark.system, pytest.mark.timeout(3000)]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def build(folder, *definitions):
    """A copy of the package in `folder`, with its kernels built by these CMake definitions."""
    shutil.copytree(ROOT / "src/baton", folder / "baton", ignore=shutil.ignore_patterns("*.so"))
    common = [f"nanobind_DIR={nanobind.cmake_dir()}", f"Python_EXECUTABLE={sys.executable}"]
    flags = [f"-D{definition}" for definition in (*common, "CMAKE_COMPILE_WARNING_AS_ERROR=ON", *definitions)]
    run("cmake", "-S", ROOT, "-B", folder / "build", *flags)
    run("cmake", "--build", folder / "build", "--parallel", os.cpu_count())
    [module] = (folder / "build").glob("_native*.so")
    shutil.copy(module, folder / "baton/backends/cpu/_native.so")


def run_backend_tests(python, paths, arguments, **environment):
    """Without `site`, so that the installed Baton cannot stand in for the copy."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **environment}
    pytest_flags = ["-q", "-p", "no:cacheprovider", "--confcutdir", "tests/backends", "--timeout", "2000"]
    run(*python, "-S", "-m", "pytest", *pytest_flags, *arguments, cwd=ROOT, env=environment)


def test_with_address_and_undefined_behaviour_sanitizers(tmp_path):
    build(tmp_path, "BATON_OPTIMIZATION=-O1", "CMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all")
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_backend_tests(
        [sys.executable],
        [tmp_path, *(path for path in sys.path if path.endswith("site-packages"))],
        # The ignored tests run no native code.
        ["tests/backends", "--ignore=tests/backends/test_graphs.py", "--ignore=tests/backends/kernels", *TINY_ONLY],
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit
    )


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
        return ["qemu-aarch64", "-cpu", processor, "-L", root, root / "usr/bin/python3"]

    for processor, best in (("neoverse-n1", "neon_dotprod"), ("cortex-a72", "neon")):
        check = f"from baton.backends.cpu import _native as n; assert next(iter(n.instruction_sets())) == {best!r}"
        run(*python(processor), "-S", "-c", check, env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))})
    tests = [f"tests/backends/test_{name}.py" for name in ("golden", "arithmetic", "ops", "state_ops", "sampler")]
    tests.append("tests/backends/test_formats.py::test_the_largest_codes_and_inputs_overflow_no_sum")
    # One for each core. On Arm, `portable` has a multiply-add of its own.
    halves = ["neon_dotprod or (portable and golden and not smollm2)", "neon and not neon_dotprod"]
    model = {"GOLDEN_MODEL_PATH": str(find_folder(REAL_MODEL))}
    together(lambda half: run_backend_tests(python("neoverse-n1"), paths, [*tests, "-k", half], **model), halves)
