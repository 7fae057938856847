"""From what the user typed to a folder on this disk."""

import os
import re
from glob import escape
from pathlib import Path

from baton.errors import SetupError
from baton.models import fp8
from baton.models.config import Config
from baton.models.registry import find_architecture
from baton.models.tensors import INDEX_FILE, no_safetensors, weight_file_names

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SMALL_FILES = [INDEX_FILE, *TOKENIZER_FILES, "preprocessor_config.json", "processor_config.json"]


def find_folder(model_path: str, *, with_weights: bool = True) -> Path:
    folder = _find_local(model_path, "config.json", "a model")
    return folder or _find_cached(model_path, with_weights) or _download(model_path, with_weights)


def find_adapter_folder(path: str) -> Path:
    """It has both of an adapter's files."""
    folder = _find_local(path, ADAPTER_CONFIG, "an adapter") or _fetch_adapter(path)
    if not os.path.isfile(folder / ADAPTER_CONFIG):  # noqa: PTH113 (Path's raises in a folder that is closed to us)
        raise SetupError(f"{path} has no {ADAPTER_CONFIG}. Give the folder that PEFT's save_pretrained wrote.")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise SetupError(
            f"{path} has no {ADAPTER_WEIGHTS}, and Baton does not read .bin files. Save the adapter again with PEFT."
        )
    return folder


def _find_local(given: str, config_file: str, what: str) -> Path | None:
    """None for a hub name."""
    try:
        path = Path(given).expanduser()
        if given and path.is_dir():
            return path
        if path.is_file():
            raise SetupError(f"{path} is a file. Give the folder that holds {config_file} and the weights.")
    except (OSError, RuntimeError) as error:
        raise SetupError(f"Cannot open {given!r} ({error}). Check the path and its permissions.") from error
    if not _HUB_NAME.fullmatch(given):
        raise SetupError(f"There is no folder {given!r}. Give {what}'s folder, or a hub name such as owner/model.")
    return None


def _cached_snapshot(name: str) -> Path | None:
    """Look in the hub's cache directly: its client takes longer to import than a small model to load."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _fetch_adapter(name: str) -> Path:
    files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    if (folder := _cached_snapshot(name)) and all((folder / file).exists() for file in files):
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        raise _explain(name, error) from error


def _find_cached(name: str, with_weights: bool) -> Path | None:
    if (folder := _cached_snapshot(name)) is None:
        return None
    needed = [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        *(weight_file_names(folder) if with_weights else ()),
    ]
    return folder if all((folder / file).exists() for file in needed) else None


def _download(name: str, with_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        # The folder is named for a commit. All files come from that one, since the branch may move meanwhile.
        folder = Path(hf_hub_download(name, "config.json")).parent
        # Whatever the config asks for in vain is refused before the long wait.
        config = Config.read(folder / "config.json")
        find_architecture(config).build(config)
        fp8.read_block(config)
        # Weights come last, so that a cached copy which has them has the optional files too.
        snapshot_download(name, revision=folder.name, allow_patterns=_SMALL_FILES)
        if not with_weights:
            return folder
        files = weight_file_names(folder)
        snapshot_download(name, revision=folder.name, allow_patterns=[escape(file) for file in files])
    except SetupError:
        raise
    except Exception as error:  # the client lets those of its HTTP library through, and has changed libraries
        raise _explain(name, error) from error
    if not any((folder / file).exists() for file in files):
        raise no_safetensors(name)
    return folder


def _explain(name: str, error: Exception) -> SetupError:
    from huggingface_hub import errors

    # A refusal may come wrapped in "not in the cache either".
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN.")
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return SetupError(f"{name} has no config.json. Choose a model in the transformers format.")
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return SetupError(
            f"{name} is neither a folder nor a model that the hub will give out. "
            "Check the spelling, and set HF_TOKEN if it is private."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return SetupError(
            f"{name} is not in the cache, and the hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return SetupError(f"The download of {name} failed ({cause}). Check the network and the disk, and try again.")
