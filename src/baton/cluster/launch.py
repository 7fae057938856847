"""The command-line flags of a supervised worker, for its first start and for restarts after the model has changed."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from baton.checkpoint.hub import parse_lora_path
from baton.config import EngineConfig
from baton.router.fleet.desired_state import DesiredState
from baton.router.fleet.worker_handle import WorkerHandle


class LaunchFlags:
    def __init__(self, config: EngineConfig, flags_of: Callable[[EngineConfig], Sequence[str]]) -> None:
        self._config = config
        self._flags_of = flags_of
        self._is_from_update = False

    def first_flags(self) -> Sequence[str]:
        return self._flags_of(self._config)

    def restart_flags(self, handle: WorkerHandle, desired: DesiredState, has_failed_to_start: bool) -> Sequence[str]:
        """Flags that name no adapter which has since been replaced or unloaded. The reconciler does the rest.

        The launch checkpoint is preferred, since an update's folder may have another tokenizer or none.
        Each failed start switches between that checkpoint and the latest update from disk.
        """
        kept = {name for name in handle.model_state.adapters if not desired.has_set_adapter(name)}
        lora_paths = tuple(given for given in self._config.lora_paths if parse_lora_path(given)[0] in kept)
        config = replace(self._config, lora_paths=lora_paths)
        self._is_from_update = bool(desired.checkpoint) and self._is_from_update != has_failed_to_start
        if desired.checkpoint and self._is_from_update:
            update = desired.checkpoint.fields
            config = replace(
                config,
                served_model_name=config.model_name,
                model_path=update["model_path"],
                revision=update.get("revision"),
                load_format=update.get("load_format") or "auto",
            )
        return self._flags_of(config)
