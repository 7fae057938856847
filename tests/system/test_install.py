"""Baton as users install it: outside the checkout, with no extras."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import REAL_MODEL, up

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_small_and_serves(tmp_path, source):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip = [environment / "bin/pip", "--quiet"]
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", target], check=True)

    assert not [*environment.glob("lib/*/site-packages/torch"), *environment.glob("lib/*/site-packages/transformers")]
    size_bytes = sum(512 * path.lstat().st_blocks for path in environment.rglob("*"))
    print(f"the environment takes {size_bytes / 1e6:.0f} MB")
    assert size_bytes < 300e6
    with up(REAL_MODEL, command=[environment / "bin/baton"], cwd=tmp_path) as server:
        answer = server.generate("The capital of France is", temperature=0, max_new_tokens=4)
        assert "<html" in server.ok("/")  # the dashboard is data, which a wheel could leave out
    assert "Paris" in answer["text"] and answer["meta_info"]["transferred_tokens"] == 5
