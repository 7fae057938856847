"""The generation options that all APIs share. A null takes the default."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct, structs

from baton import limits
from baton.errors import RequestError

TokenId = Annotated[int, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenList = Annotated[list[TokenId], Meta(max_length=limits.MAX_LISTED_TOKENS)]
TopCount = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Schema = dict[str, Any]
Unsupported = Annotated[Any, Meta(description="Not supported: refused unless it is empty.")]


class RequestBody(Struct):
    """Refuses known options that are not supported, so that none is silently ignored."""

    def __post_init__(self) -> None:
        for name in _unsupported_fields(type(self)):
            value = getattr(self, name)
            if any(each or type(each) is int for each in value) if isinstance(value, list) else value:
                raise RequestError(f"{name} is not supported", field=name)


@cache
def _unsupported_fields(kind: type[RequestBody]) -> list[str]:
    return [field.name for field in structs.fields(kind) if field.type == Unsupported]


class NamedSchema(Struct):
    body: Schema | None = msgspec.field(default=None, name="schema")
    # These only detect a bare schema that was sent without its wrapper.
    type: Any = None
    properties: Any = None
    enum: Any = None
    any_of: Any = msgspec.field(default=None, name="anyOf")
    one_of: Any = msgspec.field(default=None, name="oneOf")
    all_of: Any = msgspec.field(default=None, name="allOf")
    ref: Any = msgspec.field(default=None, name="$ref")


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: str | Schema | None = None  # llama.cpp and SGLang
    value: str | Schema | None = None  # TGI


class StructuredOutputs(RequestBody, forbid_unknown_fields=True):
    """vLLM's `structured_outputs` field."""

    json: str | Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: Name | None = None
    disable_any_whitespace: bool | None = None  # free white space is off anyway
    disable_fallback: bool | None = None  # there is one backend
    disable_additional_properties: Unsupported = None
    structural_tag: Unsupported = None


class TypedGrammar(Struct):
    """TGI's `grammar` field."""

    type: Literal["json", "regex"]
    value: str | Schema


class ConstraintFields(RequestBody, kw_only=True):
    """Every server's fields for structured output. All are read, since a client cannot tell if one is ignored."""

    response_format: ResponseFormat | None = None
    json_schema: str | Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | TypedGrammar | None = None  # llama.cpp and TGI
    format: Literal["", "text", "json"] | Schema | None = None  # Ollama
    structured_outputs: StructuredOutputs | None = None
    guided_decoding: StructuredOutputs | None = None  # its older name
    guided_json: str | Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: Name | None = None
    structural_tag: Unsupported = None
    grammar_lazy: Unsupported = None
    grammar_triggers: Unsupported = None
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    logits_processors: Unsupported = None


class ConstrainedBody(ConstraintFields, kw_only=True):
    """Refuses a constraint inside the objects in which other servers and their clients keep options."""

    extra_body: ConstraintFields | None = None
    nvext: ConstraintFields | None = None
    options: ConstraintFields | None = None
    parameters: ConstraintFields | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for wrapper in ("extra_body", "nvext", "options", "parameters"):
            refuse_constraints(getattr(self, wrapper), f"{wrapper}.", f"outside {wrapper}")


class NativeBody(ConstrainedBody, kw_only=True):
    """Refuses constraints at the top level, since `/generate` takes them in `sampling_params`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_constraints(self, "", "in sampling_params")


def refuse_constraints(fields: ConstraintFields | None, prefix: str, right_place: str) -> None:
    for name in ConstraintFields.__struct_fields__ if fields else ():
        if getattr(fields, name) not in (None, "", [], False):
            raise RequestError(f"{prefix}{name} is not read there; put it {right_place}", field=f"{prefix}{name}")


class GenerationParams(ConstrainedBody, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.MAX_SAMPLES)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: (
        Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_LISTED_TOKENS)]
        | None
    ) = None
    seed: int | None = None
    sampling_seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: TokenList | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None  # as in SGLang, it means nothing to a `tokenizer.json`
    stream_interval: Annotated[int, Meta(ge=0, le=1)] | None = None  # every token is sent as it is made
    stop_regex: Unsupported = None
    custom_params: Unsupported = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def too_many_token_ids(field: str) -> RequestError:
    return RequestError(f"{field} is over the limit of {limits.MAX_TOKEN_IDS} token ids in all", field=field)


def split_prompts(value: str | Sequence[int | str | list[int]], field: str) -> list[str | list[int]]:
    """One text, one list of token ids, or a list of those."""
    if isinstance(value, str):
        return [value]
    if len(value) > limits.MAX_TOKEN_IDS:
        raise too_many_token_ids(field)
    kinds = set(map(type, value))  # a loop in Python would hold up the event loop
    if kinds <= {int}:
        return [cast(list[int], value)]
    if int in kinds:
        raise RequestError(f"{field} mixes token ids with prompts", field=field)
    if sum(len(item) for item in value if type(item) is list) > limits.MAX_TOKEN_IDS:
        raise too_many_token_ids(field)
    return cast(list[str | list[int]], value)
