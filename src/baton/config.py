"""Every launch option, declared once: the command line's flags and their help are made from these."""

import re
import ssl
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.core.queue import SchedulePolicy
from baton.core.slo import Slo
from baton.core.tiers import WritePolicy
from baton.errors import SetupError
from baton.layout import FloatDtype, KVDtype, RecurrentDtype
from baton.runtime import net
from baton.runtime.logs import LogFormat
from baton.runtime.tls import Tls

Positive = Annotated[int, Meta(ge=1)]
Size = Annotated[int, Meta(ge=1, le=1024)]
Amount = Annotated[float, Meta(gt=0, le=1e6)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0)]
Key = Annotated[str, Meta(pattern=r"^[!-~]+$")]  # what a header can carry
LoadFormat = Literal["auto", "safetensors", "gguf", "dummy"]
Policy = Literal["cache_aware", "power_of_two", "po2", "round_robin", "random"]
PrefetchPolicy = Literal["timeout", "best_effort", "wait_complete"]
Role = Literal["unified", "prefill", "decode"]
ToolCallParserName = Literal[
    "deepseekv3", "deepseekv31", "deepseekv32", "deepseekv4", "deepseekv41", "functionary", "gemma4", "glm", "glm45",
    "glm47", "gpt-oss", "granite3", "hermes", "kimi_k2", "lfm2", "llama3", "mistral", "nemotron_h", "pythonic", "qwen",
    "qwen25", "qwen3_coder",
]  # fmt: skip
ReasoningParserName = Literal[
    "deepseek-r1", "deepseek-v3", "deepseek-v4", "gemma4", "glm45", "gpt-oss", "kimi", "kimi_k2", "mistral",
    "nemotron_3", "qwen3", "qwen3-thinking",
]  # fmt: skip

LAST_SAVES_S = 30.0  # how long a stopping worker may take to finish writing to its storage tier

_DTYPES: dict[str, FloatDtype] = {
    "float32": "float32",
    "float": "float32",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}
# The headings of `--help`.
_MODEL = "model"
_DEVICE = "device and precision"
_KV = "KV cache"
_BATCH = "batching and scheduling"
_SPECULATION = "speculative decoding"
_PARALLEL = "parallelism"
_HICACHE = "hierarchical cache"
_LORA = "LoRA, tools, images and profiles"
_LOGS = "logs"
_SLO_HELP = "the latency to keep each request within, such as ttft=2s,itl=100ms; tpot and e2e are limits too"


def _help(text: str, topic: str | None = None) -> Meta:
    return Meta(description=text, extra={"topic": topic})


def read_slo(text: str | None) -> Slo | None:
    try:
        return None if text is None else Slo.parse(text)
    except ValueError as error:
        raise SetupError(f"--slo is not valid: {error}") from None


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The model and how it is run. None and `auto` mean: worked out from the model and the machine."""

    model_path: Annotated[
        str, _help("a model's folder, GGUF file or name on the Hugging Face hub; NAME:Q4_K_M picks a GGUF file", _MODEL)
    ]
    revision: Annotated[
        str | None, _help("the branch, tag or commit of a model on the hub (default: main)", _MODEL)
    ] = None
    download_dir: Annotated[
        str | None, _help("the folder for downloads from the hub (default: the hub's own cache)", _MODEL)
    ] = None
    tokenizer_path: Annotated[
        str | None, _help("a folder, GGUF file or hub name with the tokenizer (default: the model's)", _MODEL)
    ] = None
    chat_template: Annotated[
        str | None,
        _help("a Jinja or JSON file, or one of SGLang's names, such as chatml (default: the model's)", _MODEL),
    ] = None
    random_seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        _help("makes the seeds of requests that give none the same in every run, in their order of arrival", _MODEL),
    ] = None
    served_model_name: Annotated[str | None, _help("the model's name in the API (default: the model path)", _MODEL)] = (
        None
    )
    load_format: Annotated[
        LoadFormat, _help("how to load the weights; dummy makes random ones, for measuring speed", _MODEL)
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "torch"],
        _help("cpu is the native kernels, torch is PyTorch; auto takes torch if it can use a GPU", _DEVICE),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"], _help("where to compute; auto takes a GPU if it can", _DEVICE)
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "float16", "half", "bfloat16"],
        _help("compute precision; auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU", _DEVICE),
    ] = "auto"
    attention_backend: Annotated[
        Literal["torch", "triton"] | None,
        _help("the torch backend's kernels (default: triton on a GPU, torch on the CPU)", _DEVICE),
    ] = None
    base_gpu_id: Annotated[
        Annotated[int, Meta(ge=0, le=1023)], _help("the first GPU to use; each rank takes one", _DEVICE)
    ] = 0
    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _help("share of a GPU's memory for the weights and the KV cache (default: 0.9)", _DEVICE),
    ] = None
    disable_cuda_graph: Annotated[bool, _help("do not use CUDA graphs for decode steps", _DEVICE)] = False
    cuda_graph_max_bs: Annotated[
        Size | None, _help("most tokens in a step that runs as a CUDA graph (default: 256)", _DEVICE)
    ] = None
    quantization: Annotated[
        Literal["int8", "int4"] | None, _help("quantize 16-bit weights at load (default: keep them as stored)", _DEVICE)
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("maximum compute threads (default: the usable cores)", _DEVICE),
    ] = None
    numa_node: Annotated[
        tuple[Annotated[str, Meta(pattern=r"^(none|\d{1,4}(,\d{1,4})*)$")], ...],
        _help(
            "the NUMA node of each rank, or several with commas between; none binds nothing "
            "(default: the cpu backend's processes share the nodes out)",
            _DEVICE,
        ),
    ] = ()
    is_embedding: Annotated[
        bool, _help("serve only embeddings and scores, which a pooling model needs no flag for", _MODEL)
    ] = False
    context_length: Annotated[
        Positive | None, _help("maximum tokens in a prompt and its answer (default: the model's)", _MODEL)
    ] = None
    page_size: Annotated[int, Meta(ge=1, le=4096), _help("tokens in a page of the KV cache", _KV)] = 16
    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "bfloat16", "bf16", "float32", "int8"],
        _help("precision of the KV cache; auto is float16 on the CPU, and --dtype on a GPU", _KV),
    ] = "auto"
    max_total_tokens: Annotated[
        Positive | None, _help("size of the KV cache in tokens (default: from free memory)", _KV)
    ] = None
    swa_full_tokens_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _help(
            "KV cache size of sliding-window layers, as a share of that of full-attention layers (default: up to 0.5)",
            _KV,
        ),
    ] = None
    mamba_ssm_dtype: Annotated[
        RecurrentDtype | None,
        _help("precision of the state of recurrent (linear attention) layers (default: float32)", _KV),
    ] = None
    max_mamba_cache_size: Annotated[
        Annotated[int, Meta(ge=3)] | None,
        _help("recurrent states to allocate; a request holds 2 or 3 (default: from the KV cache's size)", _KV),
    ] = None
    max_running_requests: Annotated[
        Annotated[int, Meta(ge=1, le=65536)] | None,
        _help("maximum requests in the running batch (default: from the KV cache's size)", _BATCH),
    ] = None
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        _help(
            "chunked prefill: prompt tokens in a step, or -1 for whole prompts; with --slo, only a ceiling "
            "(default: as many as take the time of five decode steps)",
            _BATCH,
        ),
    ] = None
    slo: Annotated[str | None, _help(_SLO_HELP, _BATCH)] = None
    tp_size: Annotated[
        Size | None,
        _help(
            "tensor parallelism: ranks that share each layer (default: 1, or what --ep-size and DP attention need)",
            _PARALLEL,
        ),
    ] = None
    ep_size: Annotated[
        Size, _help("expert parallelism: groups of those ranks that divide an MoE model's experts", _PARALLEL)
    ] = 1
    dp_size: Annotated[
        Size, _help("data parallelism: replicas, each with its own requests and KV cache", _PARALLEL)
    ] = 1
    enable_dp_attention: Annotated[
        bool,
        _help(
            "data-parallel attention: the --tp-size ranks form the replicas, and share one copy of the experts",
            _PARALLEL,
        ),
    ] = False
    pp_size: Annotated[Size, _help("pipeline parallelism: stages, each with some of the layers", _PARALLEL)] = 1
    nnodes: Annotated[Size, _help("hosts over which the ranks are spread", _PARALLEL)] = 1
    node_rank: Annotated[
        Annotated[int, Meta(ge=0)], _help("this host's number among them; 0 serves the API", _PARALLEL)
    ] = 0
    dist_init_addr: Annotated[str | None, _help("HOST:PORT at which node 0 waits for the others", _PARALLEL)] = None
    max_queued_requests: Annotated[
        Positive, _help("maximum sequences in the waiting queue; more get a 503, unless their API key has few", _BATCH)
    ] = 4096
    schedule_policy: Annotated[
        SchedulePolicy,
        _help("order of admission: first come first served, longest prefix match, or request priority", _BATCH),
    ] = "priority"
    speculative_algorithm: Annotated[
        Literal["auto", "NONE", "NGRAM", "STANDALONE", "NEXTN"],
        _help(
            "where drafts come from; auto is a named draft model, or on the cpu backend n-grams and any draft head",
            _SPECULATION,
        ),
    ] = "auto"
    speculative_draft_model_path: Annotated[
        str | None, _help("a small model with the same vocabulary, or the model itself to be quantized", _SPECULATION)
    ] = None
    speculative_draft_model_quantization: Annotated[
        Literal["int8", "int4", "unquant"] | None,
        _help("quantize the draft model at load (default: as --quantization)", _SPECULATION),
    ] = None
    speculative_num_steps: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        _help("most drafts that a draft model or head makes in a row (default: 8)", _SPECULATION),
    ] = None
    speculative_num_draft_tokens: Annotated[
        Annotated[int, Meta(ge=2, le=64)] | None,
        _help("most tokens of one request in a decode step, drafts included (default: 16)", _SPECULATION),
    ] = None
    tool_call_parser: Annotated[
        ToolCallParserName | None,
        _help("the format of the model's tool calls (default: from its chat template)", _LORA),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        _help("the format of the model's reasoning (default: from its chat template)", _LORA),
    ] = None
    lora_paths: Annotated[
        tuple[str, ...], _help("LoRA adapters to load: folders or hub names, or NAME=PATH", _LORA)
    ] = ()
    max_loras_per_batch: Annotated[Size, _help("maximum different LoRA adapters in a batch", _LORA)] = 8
    allowed_media_domains: Annotated[tuple[str, ...], _help("hosts from which image URLs may be fetched", _LORA)] = ()
    profile_dir: Annotated[str | None, _help("the folder under which /start_profile may write its traces", _LORA)] = (
        None
    )
    disable_radix_cache: Annotated[bool, _help("turn prefix caching off", _KV)] = False
    cache_salt_from_api_key: Annotated[
        bool | None, _help("give each API key a prefix cache of its own (default: where there are several keys)", _KV)
    ] = None
    enable_hierarchical_cache: Annotated[bool, _help("also cache prefixes in host memory or storage", _HICACHE)] = False
    hicache_ratio: Annotated[
        Amount | None,
        _help(
            "size of the host tier, as a multiple of the KV cache (default: 2, or none where there is storage)",
            _HICACHE,
        ),
    ] = None
    hicache_size: Annotated[
        Amount | None, _help("size of the host tier in GB; overrides --hicache-ratio", _HICACHE)
    ] = None
    hicache_write_policy: Annotated[
        WritePolicy, _help("when to write a page to the tiers: once computed, once hit twice, or on eviction", _HICACHE)
    ] = "write_through"
    hicache_storage_backend: Annotated[
        Literal["file", "redis", "mooncake"] | None,
        _help("the storage tier (default: file, if a path or size is given)", _HICACHE),
    ] = None
    hicache_storage_path: Annotated[
        str | None, _help("the storage tier's URL, or its folder if not the user's cache folder", _HICACHE)
    ] = None
    hicache_storage_size: Annotated[
        Amount | None, _help("size of the storage tier in GB (default: the one last given, or 10)", _HICACHE)
    ] = None
    hicache_storage_prefetch_policy: Annotated[
        PrefetchPolicy,
        _help(
            "how long a request waits for a load: up to a deadline, while the worker has other work, or to the end",
            _HICACHE,
        ),
    ] = "timeout"
    hicache_allow_other_numerics: Annotated[
        bool,
        _help(
            "also use pages from workers with another numerics id; answers may then differ in their last bits", _HICACHE
        ),
    ] = False
    disaggregation_decode_enable_offload_kvcache: Annotated[
        bool, _help("a decode worker stores the pages of its answers, for the next turn's prefill", _HICACHE)
    ] = False
    disable_overlap_schedule: Annotated[bool, _help("do not plan the next step while the current one runs", _BATCH)] = (
        False
    )
    watchdog_timeout: Annotated[Seconds, _help("seconds after which a stuck step stops the worker", _BATCH)] = 300.0
    log_requests: Annotated[bool, _help("log each request's prompt and answer", _LOGS)] = False
    log_requests_level: Annotated[
        Annotated[int, Meta(ge=0, le=3)],
        _help("how much of them: 0 is lengths, 1 adds sampling, 2 the texts' two ends, and 3 whole texts", _LOGS),
    ] = 2

    def __post_init__(self) -> None:
        read_slo(self.slo)

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @property
    def compute_dtype(self) -> FloatDtype:
        return _DTYPES.get(self.dtype, "float32")

    @property
    def kv_dtype(self) -> KVDtype:
        if self.kv_cache_dtype == "int8":
            return "int8"
        return _DTYPES.get(self.kv_cache_dtype, self.compute_dtype if self.device == "cuda" else "float16")

    @property
    def layer_ranks(self) -> int:
        """The tensor-parallel size: as given, or the least that the other sizes need."""
        return self.tp_size or max(self.ep_size, self.dp_size if self.enable_dp_attention else 1)

    @property
    def rank_count(self) -> int:
        return self.layer_ranks * self.pp_size * (1 if self.enable_dp_attention else self.dp_size)

    @property
    def storage_backend(self) -> Literal["file", "redis", "mooncake"] | None:
        return self.hicache_storage_backend or (
            "file" if self.hicache_storage_path or self.hicache_storage_size else None
        )


class ServerConfig(Struct, frozen=True, kw_only=True):
    """What workers and routers have in common as servers."""

    host: Annotated[str, _help("address to listen on")] = "127.0.0.1"
    port: Annotated[Port, _help("port to listen on; 0 takes a free one")] = 8000
    ssl_certfile: Annotated[str | None, _help("serve over TLS, with this certificate chain in PEM")] = None
    ssl_keyfile: Annotated[str | None, _help("its private key, in PEM")] = None
    ssl_ca_certs: Annotated[
        str | None, _help("admit only clients with a certificate from an authority in this PEM file")
    ] = None
    drain_timeout: Annotated[
        Annotated[float, Meta(ge=0)], _help("seconds that requests get to finish after SIGTERM")
    ] = 60.0


class ClientTlsConfig(Struct, frozen=True, kw_only=True):
    """For a router's connections to its workers, and a command's to its server."""

    client_cert_path: Annotated[
        str | None, _help("the certificate chain to show to a server that has --ssl-ca-certs, in PEM")
    ] = None
    client_key_path: Annotated[str | None, _help("its private key, in PEM")] = None
    ca_cert_paths: Annotated[tuple[str, ...], _help("PEM files of authorities to trust, beside the system's")] = ()


class LogConfig(Struct, frozen=True, kw_only=True):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _help("the lowest level to log")] = "info"
    log_format: Annotated[LogFormat, _help("json writes one object on each line")] = "text"


class AccessConfig(Struct, frozen=True, kw_only=True):
    """Who may call. It holds secrets, so it stays apart from the rest, which is shown and logged."""

    api_key: Annotated[
        Annotated[str, Meta(pattern=r"^,*[!-+\--~][!-~]*$")] | None,  # commas alone would leave the server open
        _help("the bearer token that clients must send, or several with commas between"),
    ] = None
    admin_api_key: Annotated[Key | None, _help("the bearer token for routes that change the server's state")] = None
    cluster_key: Annotated[Key | None, _help("the secret that workers prove to each other; required off loopback")] = (
        None
    )
    allowed_hosts: Annotated[
        tuple[str, ...], _help("further names, such as a proxy's, by which a loopback server with no key is reached")
    ] = ()
    allowed_origins: Annotated[
        tuple[str, ...], _help("other sites whose pages may send requests, such as https://chat.example.com")
    ] = ()

    @property
    def api_keys(self) -> list[str]:
        return list(filter(None, (self.api_key or "").split(",")))

    def salts_cache(self, cache_salt_from_api_key: bool | None) -> bool | None:
        """The flag's value once its default is applied. None means that it was not given, with at most one API key."""
        return True if cache_salt_from_api_key is None and len(set(self.api_keys)) > 1 else cache_salt_from_api_key


class ControlPlaneKey(NamedTuple):
    id: str
    name: str
    role: str
    secret: str


class ControlPlaneConfig(Struct, frozen=True, kw_only=True):
    """A router's further callers, each with a role. It holds secrets, and never goes to a worker."""

    control_plane_api_keys: Annotated[
        tuple[str, ...], _help("further keys, each as ID:NAME:ROLE:KEY, where ROLE is admin or user")
    ] = ()
    control_plane_audit_enabled: Annotated[bool, _help("log each call of an admin route, and who made it")] = False
    jwt_issuer: Annotated[Key | None, _help("also admit the JWTs of this OIDC issuer")] = None
    jwt_audience: Annotated[Key | None, _help("the audience that those tokens must name")] = None
    jwt_jwks_uri: Annotated[Key | None, _help("the URL of the issuer's keys (default: ask the issuer)")] = None
    jwt_role_claim: Annotated[Key | None, _help("the claim with a token's roles (default: roles, or else groups)")] = (
        None
    )
    jwt_role_mapping: Annotated[
        tuple[str, ...],
        _help("what those roles mean, each as NAME=admin or NAME=user; any other is user (default: admin=admin)"),
    ] = ()

    def __post_init__(self) -> None:
        keys = self.keys
        if not len(keys) == len({key.id for key in keys}) == len({key.secret for key in keys}):
            raise SetupError("--control-plane-api-keys has an id or a key twice; give each entry its own")
        if wrong := [each for each in self.jwt_role_mapping if not re.fullmatch(r".+=(?i:admin|user)", each)]:
            raise SetupError(f"--jwt-role-mapping has {wrong[0]!r}; write NAME=admin or NAME=user")
        if not any((self.jwt_issuer, self.jwt_audience, self.jwt_jwks_uri, self.jwt_role_claim, self.jwt_role_mapping)):
            return
        if not (self.jwt_issuer and self.jwt_audience):
            raise SetupError("a JWT is checked against both --jwt-issuer and --jwt-audience; give both")
        if not net.is_protected(url := self.jwt_jwks_uri or self.jwt_issuer):
            flag = "--jwt-jwks-uri" if self.jwt_jwks_uri else "--jwt-issuer"
            raise SetupError(f"{flag} is {url!r}, from which keys cannot be fetched safely; give an https:// URL")

    @property
    def has_principals(self) -> bool:
        return bool(self.control_plane_api_keys or self.jwt_issuer)

    @property
    def keys(self) -> list[ControlPlaneKey]:
        keys = []
        for number, entry in enumerate(self.control_plane_api_keys, 1):
            if not (match := re.fullmatch(r"([^:]+):([^:]*):((?i:admin|user)):([!-~]+)", entry)):
                raise SetupError(  # the entry is not shown, since it holds a secret
                    f"entry {number} of --control-plane-api-keys is not valid; "
                    "write ID:NAME:admin:KEY or ID:NAME:user:KEY, with no space in the key"
                )
            keys.append(ControlPlaneKey(match[1], match[2], match[3].lower(), match[4]))
        return keys

    @property
    def roles_by_claim(self) -> dict[str, str]:
        pairs = (each.rpartition("=") for each in self.jwt_role_mapping or ["admin=admin"])
        return {claimed: role.lower() for claimed, _, role in pairs}


class SessionConfig(Struct, frozen=True, kw_only=True):
    max_sessions: Annotated[Positive, _help("maximum open sessions of each API key")] = 1024
    session_idle_timeout: Annotated[Seconds, _help("seconds after which an unused session closes")] = 3600.0
    max_stored_responses: Annotated[Positive, _help("maximum stored responses of each API key")] = 1024
    stored_response_timeout: Annotated[Seconds, _help("seconds after which a stored response is deleted")] = 86400.0


class TransferConfig(Struct, frozen=True, kw_only=True):
    disaggregation_transfer_backend: Annotated[
        Literal["auto", "tcp", "shm", "mooncake", "nixl"],
        _help("the KV transfer backend; auto is shm on one host, or else tcp"),
    ] = "auto"
    disaggregation_ib_device: Annotated[
        str | None, _help("the RDMA devices for mooncake or nixl; none turns RDMA off (default: all)")
    ] = None
    heartbeat_timeout: Annotated[
        Annotated[float, Meta(ge=2, le=3600)], _help("seconds of silence after which a peer or a rank counts as lost")
    ] = 3.0


class RoleConfig(Struct, frozen=True, kw_only=True):
    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"],
        _help("this worker's role in prefill-decode disaggregation; null serves both phases"),
    ] = "null"
    disaggregation_bootstrap_port: Annotated[
        Port, _help("port of a prefill worker's bootstrap service, where a decode worker also looks by default")
    ] = 8998

    disaggregation_transfer_port: Annotated[
        Port, _help("port on which a prefill worker accepts KV transfer connections; 0 takes a free one")
    ] = 0
    disaggregation_advertise_host: Annotated[
        str | None, _help("the address at which peers reach this worker (default: --host)")
    ] = None
    disaggregation_advertise_port: Annotated[
        Port | None, _help("the port that is mapped to the transfer port (default: that port)")
    ] = None
    disaggregation_allowed_hosts: Annotated[
        str | None, _help("prefill hosts or ranges that any request may name, with commas between")
    ] = None

    @property
    def role(self) -> Role:
        return "unified" if self.disaggregation_mode == "null" else self.disaggregation_mode


class RouterConfig(Struct, frozen=True, kw_only=True):
    slo: Annotated[str | None, _help(_SLO_HELP)] = None
    policy: Annotated[Policy, _help("the load-balancing policy")] = "cache_aware"
    prefill_policy: Annotated[Policy | None, _help("the policy for prefill workers (default: --policy)")] = None
    decode_policy: Annotated[Policy | None, _help("the policy for decode workers (default: --policy)")] = None
    cache_threshold: Annotated[
        Annotated[float, Meta(ge=0, le=1)],
        _help("cache_aware follows a cached prefix that covers more than this share of the prompt"),
    ] = 0.3
    balance_abs_threshold: Annotated[
        Annotated[int, Meta(ge=0)],
        _help("cache_aware skips a worker with this many more requests than the least loaded one"),
    ] = 8
    balance_rel_threshold: Annotated[
        Annotated[float, Meta(ge=1)], _help("it skips that worker only if it also has this many times as many requests")
    ] = 1.5
    handoff: Annotated[
        Literal["auto", "always"],
        _help("auto splits a request where that is predicted to pay; always disaggregates every request"),
    ] = "auto"
    handoff_threshold: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        _help("under --handoff auto, split exactly the prompts with more uncached tokens than this (default: predict)"),
    ] = None
    retry_max_retries: Annotated[
        Annotated[int, Meta(ge=0)], _help("retries of a request whose workers are lost before it makes another token")
    ] = 3
    request_timeout_secs: Annotated[Seconds, _help("seconds to wait for a worker's next output")] = 1800.0
    health_check_timeout_secs: Annotated[
        Seconds, _help("seconds in which a worker must answer a health check to stay in rotation")
    ] = 3.0
    log_interval: Annotated[Seconds | None, _help("seconds between log lines of the workers' loads")] = None
    mcp_config_path: Annotated[
        str | None, _help("a YAML file of MCP servers, whose tools the router runs for /v1/responses")
    ] = None
    prometheus_port: Annotated[
        Port | None, _help("a second port that serves only /metrics (default: 29000 if its host is given)")
    ] = None
    prometheus_host: Annotated[str | None, _help("the address of that port (default: --host)")] = None

    def __post_init__(self) -> None:
        read_slo(self.slo)


class RouterSettings(Struct, frozen=True):
    routing: RouterConfig
    access: AccessConfig
    sessions: SessionConfig
    drain_timeout_s: float
    control_plane: ControlPlaneConfig
    tls: Tls | None = None
    worker_tls: ssl.SSLContext | None = None


Config = TypeVar("Config", bound=Struct)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def make_config(kind: type[Config], values: dict[str, Any]) -> Config:
    if unknown := [name for name in values if name not in kind.__struct_fields__]:
        nearest = get_close_matches(unknown[0], kind.__struct_fields__, 1)
        remedy = f"did you mean {nearest[0]}?" if nearest else "give only options of the model, and not of a server"
        raise SetupError(f"there is no option {unknown[0]}; {remedy}")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        if located := re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error)):
            problem, field = located.groups()
            raise SetupError(f"{flag_name(field)} is not valid: {problem}; give a value that fits") from None
        raise SetupError(f"{error}; see `baton serve --help` for the options") from None
