"""Resolves a model or adapter argument to a local path, downloading from the Hugging Face Hub if needed."""

import logging
import os
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from glob import escape
from pathlib import Path
from typing import NamedTuple

import msgspec

from baton.checkpoint import sentence_transformers
from baton.checkpoint.gguf.choice import choose_gguf, gguf_models
from baton.checkpoint.gguf.header import is_gguf, part_names
from baton.checkpoint.hub_cache import COMMIT, Listing, Repository, UnknownRevisionError, is_offline
from baton.checkpoint.quantized.methods import read_method
from baton.checkpoint.safetensors_files import no_safetensors, weight_file_names, weights_entry
from baton.errors import SetupError
from baton.models.config import HFConfig
from baton.models.registry import find_architecture

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TAGGED = re.compile(r"(.+):([\w./-]+)")
_REVISION = re.compile(r"(?=.{1,255}\Z)\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.*.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    *sentence_transformers.FILES,
)
_VOCABULARY_FILES = ("vocab.json", "merges.txt")  # read only in place of tokenizer.json
_WHOLE_VOCABULARIES = ("tekken.json", "tokenizer.model")  # likewise
_CLIENT_TIMEOUT_S = 10.0
_SIZE_QUERIES = 8

# Given a snapshot folder and its commit's file list, returns the files to fetch next. Empty once complete.
_Missing = Callable[[Path, Collection[str] | None], list[str]]
# Given a snapshot folder, the weight files that it lacks and their size in bytes, raises if the model cannot be served.
BeforeWeights = Callable[[Path, list[str], int], None]


class HubSnapshot(NamedTuple):
    path: Path  # a folder, or a GGUF file
    commit: str | None  # None for a local path


class _NamedAdapter(msgspec.Struct):
    lora_name: str
    lora_path: str


def find_model(
    model_path: str,
    revision: str | None = None,
    *,
    with_weights: bool = True,
    download_dir: str | None = None,
    before_weights: BeforeWeights | None = None,
) -> HubSnapshot:
    """A folder or a hub name may end in :TAG, which picks one of its GGUF files."""
    name, tag = model_path, None
    if (tagged := _TAGGED.fullmatch(model_path)) and not os.path.exists(os.path.expanduser(model_path)):  # noqa: PTH110, PTH111
        name, tag = tagged.groups()
    missing = partial(_missing_of_model, name, tag, with_weights)
    path, commit = _find_local(name, revision, "config.json", "a model") or _find_on_hub(
        Repository(name, download_dir), revision, missing, before_weights
    )
    if path.is_dir() and _wants_gguf(files := _files_in(path), tag):
        return HubSnapshot(path / choose_gguf(name, files, tag), commit)
    if tag:
        raise SetupError(f"{name} is a file. Leave out :{tag}.")
    return HubSnapshot(path, commit)


def find_folder(model_path: str, *, with_weights: bool = True) -> Path:
    return find_model(model_path, with_weights=with_weights).path


def find_tokenizer(given: str, download_dir: str | None = None) -> Path:
    """A folder, or a GGUF file. Of a hub name, only the small files are fetched."""
    if Path(given).name == "tokenizer.json":
        return Path(given).expanduser().parent
    missing = partial(_missing_beside_config, given, False, further=("config.json",))
    found = _find_local(given, None, "config.json", "a tokenizer")
    return (found or _find_on_hub(Repository(given, download_dir), None, missing)).path


def find_adapter(path: str, revision: str | None = None, download_dir: str | None = None) -> HubSnapshot:
    """Returns a folder that has both the adapter's config and its weights."""
    missing = partial(_missing_of_adapter, path)
    found = _find_local(path, revision, ADAPTER_CONFIG, "an adapter") or _find_on_hub(
        Repository(path, download_dir), revision, missing
    )
    _check_adapter_files(path, lambda file: os.path.isfile(found.path / file))  # noqa: PTH113 (Path's may raise)
    return found


def parse_lora_path(given: str) -> tuple[str, str, str | None]:
    """The name, path and revision of an entry of --lora-paths: `[NAME=]PATH`, where a hub name may end in @REVISION."""
    if given.lstrip().startswith("{"):  # SGLang's third form
        try:
            entry = msgspec.json.decode(given, type=_NamedAdapter)
        except msgspec.DecodeError as error:
            raise SetupError(f"--lora-paths has {given!r:.200} ({error}). Write it as NAME=PATH.") from None
        return entry.lora_name, entry.lora_path, None

    def is_folder(path: str) -> bool:
        return os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 (Path's raise on a long or odd name)

    is_named = "=" in given and not is_folder(given)
    name, path = given.split("=", 1) if is_named else (given, given)
    hub_name, at, revision = path.partition("@")
    if at and _HUB_NAME.fullmatch(hub_name) and not is_folder(path):
        return name if is_named else hub_name, hub_name, revision
    return name, path, None


def _check_adapter_files(path: str, has: Callable[[str], bool]) -> None:
    if not has(ADAPTER_CONFIG):
        raise SetupError(f"{path} has no {ADAPTER_CONFIG}. Give the folder that PEFT's save_pretrained wrote.")
    if not has(ADAPTER_WEIGHTS):
        raise SetupError(
            f"{path} has no {ADAPTER_WEIGHTS}, and Baton does not read .bin files. Save the adapter again with PEFT."
        )


def _find_local(given: str, revision: str | None, config_file: str, what: str) -> HubSnapshot | None:
    """The local path, or None if `given` is a hub name."""
    try:
        path = Path(given).expanduser()
        if path.is_file() and not (config_file == "config.json" and is_gguf(path)):
            raise SetupError(f"{path} is a file. Give the folder that holds {config_file} and the weights.")
        if given and (path.is_dir() or path.is_file()):
            if revision is not None:
                kind = "a folder" if path.is_dir() else "a file"
                raise SetupError(f"{given} is {kind}, and has no revision. Leave revision out, or give a hub name.")
            return HubSnapshot(path, None)
    except (OSError, RuntimeError) as error:
        raise SetupError(f"Cannot open {given!r} ({error}). Check the path and its permissions.") from error
    if given.lower().endswith(".gguf"):
        raise SetupError(f"There is no file {given!r}. Check the path, or name a file on the hub as owner/model:NAME.")
    if not _HUB_NAME.fullmatch(given):
        raise SetupError(f"There is no folder {given!r}. Give {what}'s folder, or a hub name such as owner/model.")
    return None


def _find_on_hub(
    repository: Repository, revision: str | None, missing: _Missing, before_weights: BeforeWeights | None = None
) -> HubSnapshot:
    name, revision = repository.name, "main" if revision is None else revision
    if not _REVISION.fullmatch(revision):
        raise SetupError(f"The revision {revision!r:.80} is not valid. Give a branch, a tag or a commit.")

    def lacks(listing: Listing) -> list[str]:
        return missing(repository.folder(listing.commit), listing.files)

    cached = repository.cached(revision)
    if cached and cached.files and COMMIT.fullmatch(revision) and not lacks(cached):
        return HubSnapshot(repository.folder(revision), revision)  # a commit never changes
    try:
        if is_offline():
            raise OSError("HF_HUB_OFFLINE is set")
        listing = repository.resolve(revision)
    except UnknownRevisionError:
        raise _no_revision(name, revision) from None
    except OSError as error:
        absent = lacks(cached) if cached else []
        if cached and not absent:
            level = logging.DEBUG if is_offline() else logging.WARNING  # offline is what the user asked for
            logger.log(level, "cannot ask the hub about %s (%s); using the cached %s", name, error, cached.commit)
            return HubSnapshot(repository.folder(cached.commit), cached.commit)
        is_partial = cached and repository.folder(cached.commit).is_dir()
        listing = _list_with_client(name, revision, absent if is_partial else [])
    # All files come from one commit, since the branch may move meanwhile.
    while files := lacks(listing):
        if before_weights and files[0].lower().endswith((".safetensors", ".gguf")):
            before_weights(repository.folder(listing.commit), files, _size_bytes(name, listing.commit, files))
        _download(repository, listing.commit, files)
        if lacks(listing) == files:
            raise SetupError(f"The hub did not send {', '.join(files)} of {name}. Check the network, and try again.")
    repository.write_ref(revision, listing.commit)
    return HubSnapshot(repository.folder(listing.commit), listing.commit)


def _files_in(folder: Path) -> list[str]:
    """The files at the top, and the GGUF files one folder down, where some repositories keep them."""
    return [str(path.relative_to(folder)) for pattern in ("*.*", "*/*.gguf") for path in folder.glob(pattern)]


def _wants_gguf(files: Collection[str], tag: str | None) -> bool:
    """A repository of GGUF files may have a config.json too."""
    return bool(tag) or (bool(gguf_models(files)) and not any(name.endswith(".safetensors") for name in files))


def _missing_of_model(
    name: str, tag: str | None, with_weights: bool, folder: Path, listed: Collection[str] | None
) -> list[str]:
    if _wants_gguf(files := _files_in(folder) if listed is None else listed, tag):
        try:
            parts = part_names(choose_gguf(name, files, tag))
        except SetupError:
            if listed is None:  # only the hub can tell
                return [f"a file for {tag or 'the default type'}"]
            raise
        if listed is not None and (unlisted := [part for part in parts if part not in listed]):
            raise SetupError(f"{name} lacks {unlisted[0]}, a part of the model. Choose another of its files.")
        return _absent(folder, parts)
    if listed is not None and "config.json" not in listed:
        raise SetupError(f"{name} has no config.json. Choose a model in the transformers format, or as GGUF.")
    if absent := _absent(folder, ["config.json"]):
        return absent
    if absent := _missing_beside_config(name, with_weights, folder, listed):
        # Validate the config now, so that an unsupported model fails before the long download.
        config = HFConfig.read(folder / "config.json")
        find_architecture(config).build(config)
        read_method(config)
    return absent


def _missing_beside_config(
    name: str, with_weights: bool, folder: Path, listed: Collection[str] | None, further: Collection[str] = ()
) -> list[str]:
    if listed is None:
        has_vocabulary = not _absent(folder, _VOCABULARY_FILES) or any(
            (folder / file).exists() for file in _WHOLE_VOCABULARIES
        )
        small = ["tokenizer_config.json"] if has_vocabulary else ["tokenizer.json", "tokenizer_config.json"]
        small = [] if (folder / "tekken.json").exists() else small  # which needs no other file
    else:
        patterns = (
            _SMALL_FILES if "tokenizer.json" in listed else (*_SMALL_FILES, *_VOCABULARY_FILES, *_WHOLE_VOCABULARIES)
        )
        small = [file for file in sorted(listed) if any(fnmatchcase(file, each) for each in (*patterns, *further))]
    if _lists_added_tokens(folder):
        small = [file for file in small if file != "added_tokens.json"]
    # Weights come last, so that a cached copy which has them has the optional files too.
    if (absent := _absent(folder, small)) or not with_weights:
        return absent
    entry = weights_entry(folder, listed)
    if listed is not None and entry not in listed:
        raise no_safetensors(name, entry)
    return _absent(folder, [entry]) or _absent(folder, weight_file_names(folder))


def _lists_added_tokens(folder: Path) -> bool:
    """If tokenizer_config.json lists them, added_tokens.json is not read and need not be cached."""
    path = folder / "tokenizer_config.json"
    return path.exists() and HFConfig.read(path).has("added_tokens_decoder")


def _missing_of_adapter(name: str, folder: Path, listed: Collection[str] | None) -> list[str]:
    if listed is not None:
        _check_adapter_files(name, listed.__contains__)
    return _absent(folder, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])


def _absent(folder: Path, files: Collection[str]) -> list[str]:
    return [file for file in files if not (folder / file).exists()]


def _list_with_client(name: str, revision: str, absent: list[str]) -> Listing:
    """Lists with huggingface_hub when the cache cannot serve. It waits longer, and explains a refusal."""
    from huggingface_hub import errors, model_info

    try:
        summary = model_info(name, revision=revision, timeout=_CLIENT_TIMEOUT_S)
    except errors.RevisionNotFoundError:
        raise _no_revision(name, revision) from None
    except Exception as error:  # the client leaks its HTTP library's errors, and that library varies by version
        lack = f"The cached copy of {name} lacks {', '.join(absent)}" if absent else f"{name} is not in the cache"
        raise _refusal(name, error) or SetupError(
            f"{lack}, and the hub cannot be reached ({_cause(error)}). "
            "Check the network and HF_HUB_OFFLINE, or give a folder that holds the files."
        ) from error
    return Listing(str(summary.sha), frozenset(each.rfilename for each in summary.siblings or ()))


def _size_bytes(name: str, commit: str, files: list[str]) -> int:
    """0 if the hub does not say. The download then explains any fault."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(Exception), ThreadPoolExecutor(_SIZE_QUERIES) as threads:
        urls = [hf_hub_url(name, file, revision=commit) for file in files]
        return sum(each.size or 0 for each in threads.map(get_hf_file_metadata, urls))
    return 0


def _download(repository: Repository, commit: str, files: list[str]) -> None:
    from huggingface_hub import snapshot_download

    name, patterns = repository.name, [escape(file) for file in files]
    try:
        snapshot_download(name, revision=commit, allow_patterns=patterns, cache_dir=repository.cache)
    except Exception as error:
        raise _refusal(name, error) or SetupError(
            f"The download of {files[0]} of {name} failed ({_cause(error)}). "
            "Check the network and the disk, and try again."
        ) from error


def _no_revision(name: str, revision: str) -> SetupError:
    return SetupError(f"{name} has no revision {revision!r} on the hub. Give one of its branches, tags or commits.")


def _refusal(name: str, error: Exception) -> SetupError | None:
    from huggingface_hub import errors

    # The client may wrap the HTTP error in a cache-miss error.
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN.")
    if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", None) in (401, 403, 404):
        return SetupError(
            f"{name} is neither a folder nor a model that the hub will give out. "
            "Check the spelling, and set HF_TOKEN if it is private."
        )
    return None


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
