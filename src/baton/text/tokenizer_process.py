"""Writes a tokenizer as JSON in another process, since a large vocabulary would hold a worker's GIL for too long."""

import pickle
import subprocess
import sys

from baton.text.tokenizer_classes import build_tokenizer
from baton.text.tokenizer_files import TokenizerFiles


def pack(files: TokenizerFiles) -> bytes:
    """Only this worker's own child processes read these bytes, so no outside input is ever unpickled."""
    return pickle.dumps(files)


def json_of(packed_files: bytes) -> str:
    """The effective tokenizer, serialized as `tokenizer.json`. It holds the GIL, so call it in a subprocess."""
    return str(build_tokenizer(pickle.loads(packed_files)).tokenizer.to_str())


def json_from_child(files: TokenizerFiles) -> bytes:
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, input=pack(files), stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__":
    sys.stdout.buffer.write(json_of(sys.stdin.buffer.read()).encode())
