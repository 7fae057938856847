"""Tracks the files that one rank's weights came from, and stages, verifies and loads their replacements."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from baton.backends import Runner
from baton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from baton.checkpoint.overlay import Overlay, TensorIndex
from baton.checkpoint.quantized.fp8 import SCALES_SUFFIX
from baton.checkpoint.stored import StoredTensor
from baton.checkpoint.tensors import ComputedTensor
from baton.engine.ranks.push_file import FileHandle, temp_dir_full_error
from baton.errors import RequestError, SetupError
from baton.http.fingerprint import first_difference
from baton.models.decoder import LM_HEAD

Result = TypeVar("Result")
Digests = dict[str, str]  # by the tensor's name
Stamps = dict[Path, tuple[int, ...] | None]

MAX_READ_VALUES = 2**23
_VALUES_AT_ONCE = 2**16
_MAX_FILES = 64
_COPY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class _WeightFiles:
    overlay: Overlay
    stamps: Stamps  # of the checkpoint's files, from before they were hashed
    digests: Digests  # of the tensors that this rank reads


class RankWeights:
    """An update is staged, loaded and then committed. Pushed tensors stay in unlinked files, for later reloads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        run_blocking: Callable[[Callable[[Runner], None]], Awaitable[None]],
        largest_weight: float,
        download_dir: str | None,
    ) -> None:
        """`largest_weight` is the largest magnitude that the compute type can hold."""
        self._launch_checkpoint = checkpoint
        self._largest_weight = largest_weight
        self._download_dir = download_dir
        self._run_blocking = run_blocking
        self._current = _WeightFiles(Overlay(checkpoint), _stamps(checkpoint), {})
        self._staged: _WeightFiles | None = None
        self._files: dict[Path, IO[bytes]] = {}
        self._incoming_file: IO[bytes] | None = None

    def note_loaded(self, digests: Digests) -> None:
        self._current = replace(self._current, digests=digests)

    # Staging

    async def stage_checkpoint(self, model_path: str, load_format: str, commit: str | None) -> Digests:
        def stage() -> _WeightFiles:
            checkpoint = open_checkpoint(
                model_path,
                load_format,
                commit,
                self._launch_checkpoint.served_context_tokens,
                download_dir=self._download_dir,
            )
            if self._launch_checkpoint.model.head != self._launch_checkpoint.model.embedding:
                checkpoint = checkpoint.untied()
            if self._launch_checkpoint.model.draft_head:
                checkpoint = self._with_draft_head(checkpoint)
            _check_same_architecture(self._launch_checkpoint, checkpoint)
            overlay, stamps = Overlay(checkpoint), _stamps(checkpoint)
            return _WeightFiles(overlay, stamps, self._hash(overlay, self._own_names))

        self._staged = await _in_thread(stage)
        return self._staged.digests

    async def open_push(self, handle: FileHandle) -> bool:
        """Open the leader's file. Returns False on another host, where its bytes must come through `add_to_push`."""
        self._incoming_file = handle.open()
        return self._incoming_file is not None

    async def add_to_push(self, data: bytes) -> None:
        def write() -> None:
            self._incoming_file = self._incoming_file or tempfile.TemporaryFile()  # noqa: SIM115
            self._incoming_file.write(data)
            self._incoming_file.flush()

        await _in_thread(write)

    async def stage_push(self) -> Digests:
        def stage(path: Path) -> _WeightFiles:
            current, tensors = self._current, self._tensor_index.check(path)
            kept = {name: each for name, each in current.overlay.pushed.items() if _weight_name(name) not in tensors}
            overlay = replace(current.overlay, pushed=self._compacted(kept) | tensors)
            digests = {name: each for name, each in current.digests.items() if name not in tensors}
            return _WeightFiles(
                overlay, current.stamps, digests | self._hash(overlay, self._own_names & tensors.keys())
            )

        assert self._incoming_file is not None
        path, self._incoming_file = self._keep(self._incoming_file), None
        self._staged = await _in_thread(lambda: stage(path))
        return self._staged.digests

    def commit(self) -> None:
        assert self._staged is not None
        self._current = self._staged
        self.discard()

    def discard(self) -> None:
        """Drop what is staged, and the files that the current weights do not need."""
        if self._incoming_file:
            self._incoming_file.close()
        self._staged = self._incoming_file = None
        for path in self._files.keys() - {tensor.path for tensor in self._current.overlay.pushed.values()}:
            self._files.pop(path).close()

    # Loading. These take the staged weights if there are any, and else the current ones.

    async def check_files(self) -> None:
        files = self._staged or self._current
        await _in_thread(lambda: self._check_unchanged(files, self._own_names))

    async def load(self) -> None:
        files = self._staged or self._current
        reader = files.overlay.reader(self._largest_weight)
        await self._run_blocking(lambda runner: runner.load_weights(reader))
        if changed := [name for name, digest in reader.digests.items() if files.digests.get(name) != digest]:
            raise _changed(files, changed[0])

    async def release(self) -> None:
        await self._run_blocking(lambda runner: runner.release_weights())

    async def read(self, name: str, row_count: int) -> list[Any]:
        """The first rows of a whole tensor, whichever ranks hold it."""

        def read() -> list[Any]:
            weight = self._tensor_index.weight(name)
            self._check_unchanged(self._current, [weight.name])
            if not self._current.overlay.checkpoint.is_dummy and weight.name not in self._current.overlay.tensors:
                raise RequestError(f"the model has no tensor {name[:200]!r}")
            rows = self._current.overlay.reader(self._largest_weight).read(weight)[:row_count]
            if rows.size > MAX_READ_VALUES:
                raise RequestError(f"truncate_size asks for over {MAX_READ_VALUES} values", field="truncate_size")
            pieces = np.array_split(rows, rows.size // _VALUES_AT_ONCE + 1)  # each holds the GIL only briefly
            return [row for piece in pieces for row in piece.astype(np.float32).tolist()]

        return await _in_thread(read)

    def close(self) -> None:
        self._current = replace(self._current, overlay=Overlay(self._launch_checkpoint))
        self.discard()

    @cached_property
    def _tensor_index(self) -> TensorIndex:
        return TensorIndex(self._launch_checkpoint)

    @property
    def _own_names(self) -> set[str]:
        return set(self._current.digests)

    def _with_draft_head(self, checkpoint: Checkpoint) -> Checkpoint:
        """Trainers seldom save the head. Then it is zeros, whose drafts are soon given up."""
        with suppress(SetupError):
            return checkpoint.with_draft_head()
        shapes = {name: self._tensor_index.weight(name).shape for name in self._launch_checkpoint.draft_tensor_names}
        return checkpoint.with_draft_head(
            {name: ComputedTensor(partial(np.zeros, shape, np.float32)) for name, shape in shapes.items()}
        )

    def _hash(self, overlay: Overlay, names: Iterable[str]) -> Digests:
        reader = overlay.reader(self._largest_weight)
        for name in names:
            reader.note(self._tensor_index.weight(name))
        return reader.digests

    def _check_unchanged(self, files: _WeightFiles, names: Collection[str]) -> None:
        """Hash the tensors of modified files again, since a rewritten file may still hold the same values."""
        stamps, tensors = _stamps(files.overlay.checkpoint), files.overlay.tensors
        touched = {path for path, stamp in stamps.items() if stamp != files.stamps[path]}
        for name in sorted(tensors.keys() & set(map(_weight_name, names))):
            if touched.isdisjoint(part.path for part in tensors[name].parts.values()):
                continue
            try:
                is_same = self._hash(files.overlay, [name]).items() <= files.digests.items()
            except SetupError:
                is_same = False
            if not is_same:
                raise _changed(files, name)

    def _keep(self, file: IO[bytes]) -> Path:
        self._files[path := Path(f"/dev/fd/{file.fileno()}")] = file
        return path

    def _compacted(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Copy the tensors into one file, if they are spread over many files or over mostly stale ones."""
        paths, live_bytes = {each.path for each in tensors.values()}, sum(each.size_bytes for each in tensors.values())
        if len(paths) < _MAX_FILES and sum(path.stat().st_size for path in paths) <= 2 * live_bytes + _COPY_BYTES:
            return tensors
        path, moved = self._keep(target := tempfile.TemporaryFile()), {}  # noqa: SIM115
        for name, tensor in tensors.items():
            target.write(bytes(-target.tell() % 8))
            moved[name] = tensor._replace(path=path, offset_bytes=target.tell())
            source, end = self._files[tensor.path].fileno(), tensor.offset_bytes + tensor.size_bytes
            for start in range(tensor.offset_bytes, end, _COPY_BYTES):
                target.write(os.pread(source, min(_COPY_BYTES, end - start), start))
        target.flush()
        return moved


async def _in_thread(work: Callable[[], Result]) -> Result:
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        raise temp_dir_full_error(error) from error


def _weight_name(name: str) -> str:
    return name.removesuffix(SCALES_SUFFIX)


def _stamps(checkpoint: Checkpoint) -> Stamps:
    def stamp(path: Path) -> tuple[int, ...] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    paths = {part.path for tensor in checkpoint.tensors.values() for part in tensor.parts.values()}
    return {path: stamp(path) for path in paths}


def _changed(files: _WeightFiles, name: str) -> SetupError:
    return SetupError(
        f"{name} has changed or gone in {files.overlay.checkpoint.path} since it was read. "
        "Put the files back, or replace all of the weights with /update_weights_from_disk."
    )


def _check_same_architecture(served: Checkpoint, other: Checkpoint) -> None:
    ours, theirs = ({"architectures": each.architecture, **each.shape} for each in (served, other))
    if served.model.head == served.model.embedding and other.model.head != other.model.embedding:
        raise SetupError(
            f"In {other.path}, {LM_HEAD} is not tied to the embedding, and the served model has one tensor for both "
            "(tie_word_embeddings). Start another worker on that checkpoint."
        )
    if field := first_difference(ours, theirs):
        raise SetupError(
            f"In {other.path}, {field} is {theirs.get(field)!r}, and the served model's is {ours.get(field)!r}. "
            "An update changes only the weights' values. Start another worker for another model."
        )
    for name in sorted(served.tensors.keys() | other.tensors.keys()):
        kept, new = (each.tensors[name].integer_formats if name in each.tensors else () for each in (served, other))
        if kept != new:
            raise SetupError(
                f"In {other.path}, {name} is {new[0].name if new else 'not quantized'}, and the served model's is "
                f"{kept[0].name if kept else 'not quantized'}. An update keeps each tensor's format and group size. "
                "Start another worker on that checkpoint."
            )
