"""The file store's own faults."""

import os
import random
import shutil
import stat
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from baton.errors import SetupError
from baton.storage import file
from baton.storage.file import FileStore
from baton.storage.folder import locked
from baton.storage.protocol import StoreError
from tests.storage import actors
from tests.storage.actors import CAP_BYTES, disk_bytes, files
from tests.storage.values import SIZE_BYTES, content, held, key, read, works, write

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def inner(folder):
    return folder / "baton-v1"


@pytest.fixture
def store(folder):
    with closing(FileStore(folder, CAP_BYTES)) as store:
        write(store, range(4))
        yield store


def name(number):
    return f"{key(number).hex()}.kv"


def replace_with(make):
    def spoil(path):
        path.unlink()
        make(path)

    return spoil


def test_a_file_holds_just_its_value_and_is_private(store, folder, inner):
    assert (inner / name(1)).read_bytes() == content(1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, inner)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in inner.iterdir()} == {0o600}


def test_the_cap_covers_the_index(folder):
    with closing(FileStore(folder, 3_000_000)) as store:
        write(store, range(1000), 4096)
        assert 2_000_000 < disk_bytes(folder) <= store.used_bytes() <= 3_000_000
    FileStore(folder, 50_000).close()
    assert files(folder)
    assert disk_bytes(folder) <= 50_000


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(Path.unlink, id="missing"),
        pytest.param(lambda path: os.truncate(path, SIZE_BYTES - 1), id="short"),
        pytest.param(lambda path: os.truncate(path, SIZE_BYTES + 1), id="long"),
        pytest.param(replace_with(os.mkfifo), id="pipe"),
        pytest.param(replace_with(lambda path: path.symlink_to(name(2))), id="link"),
    ],
)
def test_a_spoilt_file_misses_and_is_written_again(store, inner, spoil):
    spoil(inner / name(1))
    assert read(store, range(4)) == held(store, range(4)) == [0, 2, 3]
    write(store, [1])
    assert read(store, range(4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(Path.unlink, id="missing"),
        pytest.param(lambda path: os.truncate(path, 0), id="empty"),
        pytest.param(lambda path: os.truncate(path, 2000), id="short"),
        pytest.param(lambda path: path.write_bytes(content(0)), id="noise"),
        pytest.param(replace_with(lambda path: path.symlink_to(name(2))), id="link"),
    ],
)
def test_a_spoilt_index_is_rebuilt_from_the_files(store, folder, inner, spoil, restart):
    with closing(FileStore(folder, CAP_BYTES)) as other:
        (inner / f"{key(9).hex()}.part").write_bytes(content(9))
        spoil(inner / "index.sqlite")
        if restart:
            FileStore(folder, CAP_BYTES).close()
        else:
            with suppress(StoreError):  # the call that meets the damage may fail
                held(store, [0])
        assert read(store, range(10)) == read(other, range(10)) == [0, 1, 2, 3]
        write(other, range(4, 8))
    assert read(store, range(10)) == [4, 5, 6, 7]
    assert len(files(folder)) == 4


def test_a_deleted_folder_is_made_again(store, folder):
    shutil.rmtree(folder)
    assert held(store, range(4)) == []
    assert works(store)


def test_eviction_moves_past_a_file_that_cannot_be_deleted(store, inner):
    stuck = inner / name(0)
    replace_with(Path.mkdir)(stuck)  # permissions would not stop root
    for number in range(4, 12):
        write(store, [number])
    assert read(store, range(12)) == [9, 10, 11], "the stuck file still counts"
    store.clear()
    assert held(store, range(12)) == []
    stuck.rmdir()
    write(store, range(4))
    assert read(store, range(4)) == [0, 1, 2, 3]


def test_foreign_files_stay(store, folder, inner):
    foreign = [folder / name(7), inner / "notes.txt", inner / f"{name(8)}.backup"]
    for path in foreign:
        path.write_bytes(b"mine")
    (inner / name(9)).symlink_to(foreign[0])
    (inner / "index.sqlite").unlink()
    write(store, range(10, 20))
    store.clear()
    assert [path.read_bytes() for path in (*foreign, inner / name(9))] == [b"mine"] * 4
    assert len(files(folder)) == 3


def test_a_process_that_keeps_the_lock_stalls_others_only_briefly(store, inner, monkeypatch):
    monkeypatch.setattr(file, "_LOCK_TIMEOUT_S", 0.05)
    with locked(inner, 1), pytest.raises(StoreError, match="another process keeps it locked"):
        held(store, [0])
    assert works(store)


@pytest.mark.parametrize("actor", [actors.die_at_every_step, actors.meet_a_size_limit])
def test_a_write_that_ends_early(actor, folder):
    subprocess.run(actors.command(actor, folder), cwd=ROOT, check=True)


def test_busy_processes_share_the_cap_and_may_be_killed(store, folder, inner):
    with ExitStack() as stack:
        processes = []
        for _ in range(3):
            process = subprocess.Popen(actors.command(actors.churn, folder), cwd=ROOT, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.stdout.readline() for process in processes] == [b"busy\n"] * 3
        for _ in range(100):
            read(store, range(7))
            with locked(inner, 10):
                assert disk_bytes(folder) <= CAP_BYTES
        assert [process.poll() for process in processes] == [None] * 3
    store.clear()
    assert files(folder) == []


class TestRefusedFolders:
    def test_one_that_cannot_be_made(self, folder):
        folder.touch()
        with pytest.raises(SetupError, match=r"cannot make the folder .*--hicache-storage-path"):
            FileStore(folder / "below", CAP_BYTES)

    @pytest.mark.parametrize(("part", "mode"), [(".", 0o777), (".", 0o770), ("baton-v1", 0o750)])
    def test_one_that_is_open_to_others(self, store, folder, part, mode):
        (folder / part).chmod(mode)
        with pytest.raises(SetupError, match="open to other users; run `chmod 700`"):
            FileStore(folder, CAP_BYTES)

    def test_one_of_another_user(self, store, folder, monkeypatch):
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(SetupError, match="belongs to another user"):
            FileStore(folder, CAP_BYTES)

    def test_a_link_in_place_of_the_subfolder(self, tmp_path, folder, inner):
        folder.mkdir(0o700)
        inner.symlink_to(tmp_path)
        with pytest.raises(SetupError, match="symbolic link"):
            FileStore(folder, CAP_BYTES)


def test_a_flipped_bit_in_the_index_costs_at_most_some_calls(folder, inner):
    rng = random.Random(0)
    for _ in range(60):
        with closing(FileStore(folder, CAP_BYTES)) as store:
            write(store, range(4))
        data = bytearray((inner / "index.sqlite").read_bytes())
        data[rng.choice([place for place, byte in enumerate(data) if byte])] ^= 1 << rng.randrange(8)
        (inner / "index.sqlite").write_bytes(data)
        with closing(FileStore(folder, CAP_BYTES)) as store:
            for first in (4, 8, 12):
                with suppress(StoreError):
                    write(store, range(first, first + 4))
            assert read(store, range(12, 16)) == [12, 13, 14, 15]
        shutil.rmtree(inner)
