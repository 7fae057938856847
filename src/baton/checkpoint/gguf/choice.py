"""Picks one model among the GGUF files of a repository or a folder."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from baton.checkpoint.gguf.header import PART, part_names
from baton.errors import SetupError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
_LISTED_NAMES = 30


def gguf_models(files: Collection[str]) -> list[str]:
    """Each model's file, or its first part."""
    named = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({part_names(name)[0] for name in named if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def choose_gguf(where: str, files: Collection[str], tag: str | None) -> str:
    """The model that has the tag as a whole word of its path, in any case. Of Q4_K_M and UD-Q4_K_M, the shorter."""
    models = gguf_models(files)
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        matches = sorted((name for name in models if word.search(name)), key=_rank)
        if len(matches) > 1 and _rank(matches[0]) == _rank(matches[1]):
            raise SetupError(f"{where} has several files for {wanted}: {_listed(matches)}. Give one as {where}:NAME.")
        if matches:
            return matches[0]
    if not tag and len(models) == 1:
        return models[0]
    if not models:
        raise SetupError(f"{where} has no GGUF files. Leave out :{tag}, or give a repository that has them.")
    wanted = tag or " or ".join(_DEFAULT_TAGS)
    raise SetupError(f"{where} has no file for {wanted}. Give one of these as {where}:NAME: {_listed(models)}.")


def _rank(path: str) -> tuple[int, bool]:
    """A repository may have one model both whole and in parts."""
    name = PurePosixPath(path).name
    return (len(found[1]), True) if (found := PART.fullmatch(name)) else (len(name) - len(".gguf"), False)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED_NAMES]) + ", ..." * (len(names) > _LISTED_NAMES)
