"""Exits a child process with its parent. The child's stdin is a pipe that closes however the parent ends."""

import os
import sys
import threading

from baton.runtime.logs import exit_now


def exit_with_parent() -> None:
    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        exit_now(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
