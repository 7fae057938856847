"""Reads the files with which sentence-transformers makes an embedding model or a reranker of a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec

from baton.errors import SetupError
from baton.models.config import RESTORE, SERVED_CONTEXT, HFConfig
from baton.models.decoder import Decoder
from baton.models.pooling import Classifier, PoolingModel
from baton.ops.protocol import Pooling, Projection

_SETTINGS_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
FILES = ("modules.json", _SETTINGS_FILE, _PROMPTS_FILE, "*_Pooling/config.json", "*_LogitScore/config.json")

_POOLINGS: dict[str, Pooling] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")


class _ListedModule(msgspec.Struct):
    type: str
    path: str = ""


def with_pooler(model: Decoder, config: HFConfig) -> Decoder:
    """The model with the pooler that its folder asks for, if any."""
    folder, modules = config.source.parent, _read_modules(config.source.with_name("modules.json"))
    if "LogitScore" in modules or (_is_named_qwen_reranker(config) and not isinstance(model, PoolingModel)):
        return _reranker(model, config, modules.get("LogitScore"))
    if "Pooling" not in modules:
        return model
    settings, prompts = _optional(folder / _SETTINGS_FILE), _optional(folder / _PROMPTS_FILE)
    pooler = HFConfig.read(modules["Pooling"])
    if prefix := prompts.section("prompts").text(prompts.text("default_prompt_name", ""), ""):
        pooler.choice("include_prompt", True)
    changes = {
        "pooling": _pooling(pooler),
        "normalizes": "Normalize" in modules,
        "text_prefix": prefix,
        "lowers_case": settings.flag("do_lower_case", False),
    }
    config.used.update({f"pooler {name}": value for name, value in changes.items() if isinstance(value, str | bool)})
    # A model was trained on texts of up to its max_seq_length, though it may have more positions.
    most_tokens = model.context_length
    if not config.has(SERVED_CONTEXT):
        stated = _optional(folder / "tokenizer_config.json").values.get("model_max_length")
        most_tokens = min(most_tokens, settings.count("max_seq_length", stated if type(stated) is int else most_tokens))
    return PoolingModel.of(model, **changes, head=model.embedding, classifier=None, stated_context_tokens=most_tokens)


def _optional(path: Path) -> HFConfig:
    return HFConfig.read(path) if path.exists() else HFConfig({}, path)


def _read_modules(path: Path) -> dict[str, Path]:
    """Each module's settings file, by the name of its class."""
    if not path.exists():
        return {}
    try:
        modules = msgspec.convert(json.loads(path.read_bytes()), list[_ListedModule])
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read {path} ({error}). {RESTORE}") from error
    found = {module.type.rpartition(".")[2]: path.parent / Path(module.path).name / "config.json" for module in modules}
    if unknown := next((name for name in found if name not in _KNOWN_MODULES), None):
        raise SetupError(
            f"{path} has the module {unknown!r:.80}, which Baton does not support. "
            f"Choose a model with only these: {', '.join(_KNOWN_MODULES)}."
        )
    return found


def _pooling(pooler: HFConfig) -> Pooling:
    """Newer files name the mode, and older ones have a flag for each."""
    flagged = (
        key.removeprefix("pooling_mode_")
        for key, is_on in pooler.values.items()
        if key.startswith("pooling_mode_") and is_on
    )
    named = pooler.values.get("pooling_mode") or [
        name.removesuffix("_tokens").removesuffix("_token") for name in flagged
    ]
    names = named if isinstance(named, list) else [named]
    return _POOLINGS[
        pooler.with_values(pooling_mode="+".join(map(str, names)) or "mean").choice("pooling_mode", *_POOLINGS)
    ]


def _is_named_qwen_reranker(config: HFConfig) -> bool:
    """As first published, only its name tells Qwen3-Reranker from a chat model."""
    folder = config.source.parent.absolute()
    name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    return config.values.get("model_type") == "qwen3" and "reranker" in name.lower()


def _reranker(model: Decoder, config: HFConfig, settings_path: Path | None) -> PoolingModel:
    """Its score is the chance that it answers "yes" and not "no"."""
    config.unrecorded.choice("model_type", "qwen3")  # Baton knows only Qwen3-Reranker's prompt
    if settings_path:
        settings = HFConfig.read(settings_path)
    else:
        settings = HFConfig.read(config.source.with_name("tokenizer.json")).section("model").section("vocab")
        settings = settings.with_aliases(false_token_id="no", true_token_id="yes")
    tokens = [replace(settings, used=config.used).count(name, least=0) for name in ("false_token_id", "true_token_id")]
    if max(tokens) >= model.vocab_size:
        raise settings.invalid("true_token_id", "a token of the model")
    rows = replace(model.head, keeps_precision=True).take(tokens)
    return PoolingModel.of(model, classifier=Classifier(Projection(rows), ("no", "yes"), "softmax", needs_pairs=True))
