"""The backend's own tests, on a build with sanitizers."""

import subprocess
import sys

import pytest

from tests.system.building import build, run_backend_tests

TINY_ONLY = ["-k", "not smollm2 and not real_weights"]  # real weights reach no other code, and would take minutes

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(3000)]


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
