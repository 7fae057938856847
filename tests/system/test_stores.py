"""The stores' tests that need a namespace: Mooncake on loopback alone, and file systems of their own."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.storage import actors
from tests.system.loopback import pytest_with

pytestmark = pytest.mark.system


@pytest.mark.parametrize("tests", ["test_contract.py", "test_mooncake.py"])
def test_mooncake(tests):
    pytest_with("mooncake", f"tests/storage/{tests}")


def _run_on(file_system, actor, folder):
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    mount = ["sh", "-c", f'mount -t {file_system} none "$0" && exec "$@"', folder]
    subprocess.run([*unshare, *mount, *actors.command(actor, folder)], cwd=Path(__file__).parents[2], check=True)


def test_a_full_disk(tmp_path):
    _run_on("tmpfs -o size=2m,mode=700", actors.fill_the_disk, tmp_path)


def test_a_file_system_with_no_direct_io(tmp_path):
    _run_on("ramfs", actors.write_and_read, tmp_path)
