"""The replies of `/v1/models`, `/model_info`, `/server_info` and the load routes."""

import os
import time
from dataclasses import asdict
from datetime import UTC, datetime

import msgspec

from baton import __version__
from baton.api.reply import Json
from baton.api.service import Service
from baton.sizing.draft import speculates
from baton.storage.selection import shown_path


class ServerInfo:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._worker = service.worker
        self._model = service.worker.model
        self.started_s = time.time()

    def models(self) -> Json:
        model, name = self._model, self._model.config.model_name
        card = {"id": name, "object": "model", "created": int(self.started_s), "owned_by": "baton", "root": name}
        card |= {"parent": None, "max_model_len": model.sizes.context_length}
        adapters = [card | {"id": each.name, "root": each.path, "parent": name} for each in model.adapters.values()]
        return {"object": "list", "data": [card, *adapters]}

    def model_info(self) -> Json:
        model = self._model
        return {
            "model_path": model.config.model_path,
            "tokenizer_path": model.config.tokenizer_path or model.config.model_path,
            "served_model_name": model.config.model_name,
            "model_type": model.checkpoint.model_type,
            "architectures": [model.checkpoint.architecture],
            "is_generation": model.generates,
            "has_image_understanding": model.checkpoint.vision is not None,
            "has_audio_understanding": False,
            "preferred_sampling_params": None,
            "weight_version": model.weight_version,
            "disaggregation_mode": self._worker.disaggregation_mode,
        }

    def server_info(self) -> Json:
        worker, model, sizes = self._worker, self._model, self._model.sizes
        return {
            **msgspec.structs.asdict(model.config),
            "served_model_name": model.config.model_name,
            "hicache_storage_path": model.config.hicache_storage_path and shown_path(model.config.hicache_storage_path),
            "is_embedding": not model.generates,
            "speculates": speculates(model.config, model.checkpoint),
            "threads": sizes.threads,
            "context_length": sizes.context_length,
            "max_total_tokens": sizes.pool_tokens,
            "max_total_num_tokens": sizes.pool_tokens,
            "max_running_requests": sizes.max_running_requests,
            "chunked_prefill_size": sizes.chunk_tokens,
            "cuda_graph_max_bs": sizes.graph_rows,
            "disaggregation_mode": worker.disaggregation_mode,
            "disaggregation_bootstrap_port": worker.peer_listener.bootstrap_port,
            "tp_size": sizes.parallelism.expert_ranks,
            "transports": sorted({name for loop in worker.loops for name in loop.peers.transport_names}),
            "version": __version__,
            "pid": os.getpid(),
            "instance_id": worker.instance_id,
            "role": worker.role,
            "launch_role": worker.launch_role,
            "is_draining": self._service.drain.is_draining,
            "active_calls": self._service.drain.active,
            "fingerprint": worker.hello.fingerprint,
            "launch_weights": worker.launch_weights,
            "is_paused": worker.gate.is_paused,
            "weight_version": model.weight_version,
            "weights_path": model.weights_path,
            "rank_count": sizes.parallelism.rank_count,
            "released_memory": sorted(worker.gate.released),
            "loaded_adapters": {
                name: {"path": adapter.path, "digest": adapter.digest.hex()} for name, adapter in model.adapters.items()
            },
            "numerics_id": worker.hello.numerics_id,
            "instruction_set": worker.instruction_set,
            "speed": worker.speed(),
            "tiers": worker.tier_stats(),
            "internal_states": [asdict(stats) for stats in worker.stats()],
        }

    def loads(self) -> Json:
        timestamp, loads = datetime.now(UTC).isoformat(), self._service.metrics.loads()
        return {
            "timestamp": timestamp,
            "version": __version__,
            "dp_rank_count": len(loads),
            "loads": loads,
        }

    def older_loads(self) -> list[Json]:
        return [
            {
                "dp_rank": load["dp_rank"],
                "num_reqs": load["num_total_reqs"],
                "num_waiting_reqs": load["num_waiting_reqs"],
                "num_tokens": load["num_total_tokens"],
            }
            for load in self._service.metrics.loads()
        ]
