"""The types of replies, for `/openapi.json`. A test checks real replies against them."""

from typing import Any, Literal, NotRequired, TypedDict

from baton.http.openapi import Json

Finish = Literal["stop", "length", "tool_calls"]


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: NotRequired[int]
    prompt_tokens_details: NotRequired[dict[str, int]]


class ReplyHead(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    metadata: dict[str, str]


class AnswerMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class ChatChoice(TypedDict):
    index: int
    message: AnswerMessage
    logprobs: Json | None
    finish_reason: Finish


class ChatCompletion(ReplyHead):
    choices: list[ChatChoice]


class Response(TypedDict):
    id: str
    object: str
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Json]
    usage: Json


class InputTokens(TypedDict):
    input_tokens: int


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Json | None
    finish_reason: Finish


class Completion(ReplyHead):
    choices: list[CompletionChoice]


class Embedding(TypedDict):
    object: str
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: str
    model: str
    data: list[Embedding]
    usage: Usage
    metadata: Json


class _Scored(TypedDict):
    id: str
    model: str
    usage: Usage
    metadata: Json


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Reranked(_Scored):
    results: list[RankedDocument]


class Scores(_Scored):
    object: str
    scores: list[list[float]]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classified(_Scored):
    object: str
    data: list[Classification]


class MetaInfo(TypedDict):
    id: str
    finish_reason: Json
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    transferred_tokens: int
    num_retractions: int
    weight_version: str
    e2e_latency: float
    spec_verify_ct: NotRequired[int]
    spec_draft_token_num: NotRequired[int]
    spec_accept_token_num: NotRequired[int]
    spec_accept_rate: NotRequired[float]
    spec_accept_length: NotRequired[float]
    input_token_logprobs: NotRequired[list[tuple[float | None, int, str | None]]]
    output_token_logprobs: NotRequired[list[tuple[float, int, str | None]]]
    hidden_states: NotRequired[list[list[Any]]]


class Generated(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    prompt_token_ids: NotRequired[list[int]]


class Encoded(TypedDict):
    embedding: list[float]
    meta_info: Json


class Tokenized(TypedDict):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class Detokenized(TypedDict):
    text: str | list[str]


class Models(TypedDict):
    object: str
    data: list[Json]


class Loads(TypedDict):
    timestamp: str
    version: str
    dp_rank_count: int
    loads: list[Json]


class SuccessReply(TypedDict):
    success: bool
    message: str


class Updated(SuccessReply):
    weight_version: NotRequired[str]
    num_paused_requests: NotRequired[int]
    revision: NotRequired[str | None]


class AdapterResult(TypedDict):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
    revision: NotRequired[str | None]  # the hub commit that was loaded


class StatusReply(TypedDict):
    message: str
    status: Literal["ok"]
