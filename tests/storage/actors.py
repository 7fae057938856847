"""What the file store's tests run in processes of their own: `python -m tests.storage.actors NAME FOLDER`."""

import itertools
import os
import resource
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

from baton.storage.file import FileStore
from tests.storage.values import SIZE_BYTES, held, keys, read, works, write

CAP_BYTES = 460_000  # four values and the index


def command(actor, folder):
    return [sys.executable, "-m", __name__, actor.__name__, str(folder)]


def files(folder):
    return sorted(path for path in folder.glob("*/*") if not path.name.startswith("index.sqlite"))


def disk_bytes(folder):
    return sum(path.lstat().st_size for path in folder.glob("*/*"))


def die_at_every_step(folder):
    """A write that replaces one value and evicts another is killed before each of its calls to the system."""
    with closing(FileStore(folder, CAP_BYTES)) as survivor:
        for step in itertools.count():
            write(survivor, range(4))
            if not (pid := os.fork()):
                victim = FileStore(folder, CAP_BYTES)
                _die_before_call(step)
                write(victim, [3, 4])
                os._exit(0)
            if os.waitpid(pid, 0)[1] == 0:
                break
            assert disk_bytes(folder) <= CAP_BYTES
            assert {1, 2} <= set(read(survivor, range(5)))
            if step % 2:
                assert works(survivor, 3)
                assert works(survivor, 4)
            write(survivor, range(10, 14))
            assert len(files(folder)) == 4, f"a kill at step {step} has leaked a file"
    assert step > 20


def _die_before_call(step):
    calls = itertools.count()

    def watch(_frame, event, function):
        if event != "c_call":
            return
        is_commit = isinstance(function.__self__, sqlite3.Connection) and function.__name__ == "commit"
        if (is_commit or function.__module__ == "posix") and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def churn(folder):
    store = FileStore(folder, CAP_BYTES)
    for turn in itertools.count():
        numbers = [turn % 7, (turn + os.getpid()) % 7]
        write(store, numbers)
        read(store, range(7))
        store.touch(keys(numbers))
        if turn == 20:
            print("busy", flush=True)


def meet_a_size_limit(folder):
    store = FileStore(folder, CAP_BYTES)
    write(store, [1])
    used_bytes = store.used_bytes()
    _, highest = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit_bytes in (SIZE_BYTES // 2, 0):  # the second stops the index too
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, highest))
        assert not works(store, 2)
        assert read(store, [1, 2]) == [1]
        assert store.used_bytes() == used_bytes
        assert len(files(folder)) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (highest, highest))
    assert works(store, 2)


def fill_the_disk(folder):
    """`folder` is a small file system."""
    filler = folder / "filler"
    _fill(filler)
    store = FileStore(folder, 10**9)
    assert not works(store)
    filler.unlink()
    stored = list(itertools.takewhile(lambda number: works(store, number), range(1000)))
    assert 0 < len(stored) == len(files(folder)) < 1000
    _fill(filler)
    assert not works(store, 2000)
    assert read(FileStore(folder, 10**9), stored) == stored
    store.clear()
    assert held(store, stored) == []
    assert works(store, 2000)


def _fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def write_and_read(folder):
    assert works(FileStore(folder, CAP_BYTES))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
