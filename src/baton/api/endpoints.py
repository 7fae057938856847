"""The HTTP routes that both a worker and a router serve, each declared once.

`api/app.py` and `router/app.py` supply the handlers. Types that would import the engine are given by name, so that a
router loads them only when it is asked for `/openapi.json`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp.typedefs import Handler

from baton.api import schemas
from baton.http.access import Access
from baton.http.openapi import Json
from baton.http.routes import Route
from baton.http.sessions import CloseSession, Name, OpenSession

MAX_FLUSH_WAIT_S = 3600
PROMPT_ONLY_PATHS = ("/v1/embeddings", "/encode", "/v1/rerank", "/v2/rerank", "/v1/score", "/v1/classify")
# The health check's request for a model that does not generate. Embedders, rerankers and classifiers all take it.
SCORE_PROBE = {"query": "a", "items": ["a"], "truncate_prompt_tokens": -1}


@dataclass(frozen=True)
class ApiEndpoint:
    """A `Route` without its handler."""

    methods: str
    paths: str
    summary: str
    access: Access = "inference"
    body: Any = None
    reply: Any = None
    streams: bool = False
    query: dict[str, Any] = field(default_factory=dict)
    takes_bytes: bool = False

    @property
    def path(self) -> str:
        return self.paths.split()[0]


def bind(handlers: Mapping[str, Handler]) -> list[Route]:
    """The shared routes. `handlers` has one handler for each endpoint, under its first path."""
    if unmatched := handlers.keys() ^ {endpoint.path for endpoint in ENDPOINTS}:
        raise ValueError(f"each endpoint needs one handler, but these do not match: {', '.join(sorted(unmatched))}")
    return [Route(handler=handlers[endpoint.path], **vars(endpoint)) for endpoint in ENDPOINTS]


def _inference(methods: str, paths: str, summary: str, body: str, reply: Any, *, streams: bool = False) -> ApiEndpoint:
    return ApiEndpoint(methods, paths, summary, body=f"baton.api.{body}", reply=reply, streams=streams)


def _admin(methods: str, path: str, summary: str, body: str | None, reply: Any, **options: Any) -> ApiEndpoint:
    return ApiEndpoint(methods, path, summary, "admin", body and f"baton.api.admin.{body}", reply, **options)


_GENERATED = schemas.Generated | list[schemas.Generated]
_ENCODED = schemas.Encoded | list[schemas.Encoded]
_FLUSH_QUERY = {
    "timeout": {"type": "number", "minimum": 0, "maximum": MAX_FLUSH_WAIT_S},
    "tier": {"enum": ["device", "host", "storage", "all"]},
}
_TENSOR_QUERY = {
    "weight_version": {"type": "string"},
    "abort_all_requests": {"type": "boolean"},
    "check_only": {"type": "boolean"},
}

ENDPOINTS = (
    # Inference
    _inference(
        "POST", "/v1/chat/completions", "Chat", "openai.chat_body:ChatBody", schemas.ChatCompletion, streams=True
    ),
    _inference(
        "POST", "/v1/completions", "Complete", "openai.completions:CompletionBody", schemas.Completion, streams=True
    ),
    _inference(
        "POST", "/v1/responses", "Respond", "openai.responses_body:ResponsesBody", schemas.Response, streams=True
    ),
    ApiEndpoint("GET DELETE", "/v1/responses/{response_id}", "Get or delete a stored response", reply=Json),
    _inference(
        "POST",
        "/v1/messages",
        "Chat, as Anthropic does",
        "anthropic.messages_body:MessagesBody",
        schemas.AnthropicMessage,
        streams=True,
    ),
    _inference(
        "POST",
        "/v1/messages/count_tokens",
        "Count a chat's tokens",
        "anthropic.messages_body:PromptBody",
        schemas.InputTokens,
    ),
    _inference("POST", "/v1/embeddings", "Embed", "embeddings:EmbeddingBody", schemas.Embeddings),
    _inference("POST", "/v1/rerank /v2/rerank", "Rank documents", "scoring:RerankBody", schemas.Reranked),
    _inference("POST", "/v1/score", "Score items", "scoring:ScoreBody", schemas.Scores),
    _inference("POST", "/v1/classify", "Classify", "scoring:ClassifyBody", schemas.Classified),
    _inference("POST PUT", "/generate", "Generate", "sglang.generate:GenerateBody", _GENERATED, streams=True),
    _inference("POST PUT", "/encode", "Embed", "embeddings:EncodeBody", _ENCODED),
    _inference("POST", "/tokenize /v1/tokenize", "Text to ids", "tokenization:TokenizeBody", schemas.Tokenized),
    _inference("POST", "/detokenize /v1/detokenize", "Ids to text", "tokenization:DetokenizeBody", schemas.Detokenized),
    ApiEndpoint("GET POST", "/open_session", "Open a session", body=OpenSession, reply=Name),
    ApiEndpoint("GET POST", "/close_session", "Close a session", body=CloseSession),
    ApiEndpoint("POST", "/abort_request", "Abort requests", "own", "baton.api.admin.control:AbortBody"),
    # Information and health checks
    ApiEndpoint("GET", "/v1/models", "The served model", reply=schemas.Models),
    ApiEndpoint("GET", "/v1/models/{model:.+}", "One model", reply=Json),
    ApiEndpoint("GET", "/model_info /get_model_info", "About the model", reply=Json),
    ApiEndpoint("GET", "/server_info /get_server_info", "Settings and state", reply=Json),
    ApiEndpoint("GET", "/v1/loads", "The load", reply=schemas.Loads),
    ApiEndpoint("GET", "/get_load", "The load, in SGLang's older form", reply=list[Json]),
    ApiEndpoint("GET", "/health", "Whether requests can be served", "public"),
    ApiEndpoint("GET", "/health_generate", "Whether a token can be generated", "open"),
    ApiEndpoint("GET", "/metrics", "Prometheus metrics", "public", reply=str),
    ApiEndpoint("GET", "/openapi.json", "This document", reply=Json),
    # The scheduler and the prefix cache
    _admin("GET POST", "/flush_cache", "Empty the prefix cache", None, str, query=_FLUSH_QUERY),
    _admin("POST", "/pause_generation", "Pause generation", "control:PauseBody", schemas.StatusReply),
    _admin("POST", "/continue_generation", "Continue generation", None, schemas.StatusReply),
    # LoRA adapters
    _admin("POST", "/load_lora_adapter", "Load a LoRA adapter", "adapters:LoadAdapterBody", schemas.AdapterResult),
    _admin(
        "POST", "/unload_lora_adapter", "Unload a LoRA adapter", "adapters:UnloadAdapterBody", schemas.AdapterResult
    ),
    # Weights and memory
    _admin("POST", "/update_weights_from_disk", "Load a checkpoint", "weights:DiskBody", schemas.Updated),
    _admin(
        "POST",
        "/update_weights_from_tensor",
        "Load tensors, sent as safetensors",
        "weights:TensorBody",
        schemas.Updated,
        query=_TENSOR_QUERY,
        takes_bytes=True,
    ),
    _admin(
        "POST", "/init_weights_update_group", "Join a trainer's group", "weights:InitGroupBody", schemas.SuccessReply
    ),
    _admin(
        "POST", "/update_weights_from_distributed", "Receive a broadcast", "weights:DistributedBody", schemas.Updated
    ),
    _admin(
        "POST", "/destroy_weights_update_group", "Leave a trainer's group", "weights:GroupBody", schemas.SuccessReply
    ),
    _admin("GET POST", "/get_weights_by_name", "A tensor's first rows", "weights:ReadBody", list[Any]),
    _admin("GET POST", "/release_memory_occupation", "Release memory", "weights:ReleaseBody", Any),
    _admin("GET POST", "/resume_memory_occupation", "Reallocate released memory", "weights:MemoryBody", Any),
    # Profiling
    _admin("GET POST", "/start_profile", "Start a profile", "profiling:ProfileBody", str),
    _admin("GET POST", "/stop_profile", "Stop the profile and write its traces", None, str),
    _admin("GET POST", "/start_expert_distribution_record", "Count each expert's tokens", None, str),
    _admin("GET POST", "/stop_expert_distribution_record", "Stop counting the experts' tokens", None, str),
    _admin(
        "GET POST",
        "/dump_expert_distribution_record",
        "Return the counts, and clear them",
        None,
        "baton.engine.admin.profiler:ExpertRecord",
    ),
)
