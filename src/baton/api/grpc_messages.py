"""Between the gRPC service's messages and the native dialect."""

from array import array
from collections.abc import AsyncIterator, Sequence
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from baton.api.native.reply import GenerateReply, PromptView
from baton.api.reply import Json
from baton.engine.choice import Choice

_SAME_IN_BOTH = (
    "temperature",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "min_new_tokens",
    "ignore_eos",
    "no_stop_trim",
)
_UNSET_WHEN_ZERO = (
    "top_p",
    "top_k",
    "repetition_penalty",
    "n",
    "regex",
    "json_schema",
    "structural_tag",
    "stream_interval",
)


def known_fields(message: Any, values: Json) -> Json:
    return {name: value for name, value in values.items() if name in message.DESCRIPTOR.fields_by_name}


def generate_fields(request: Any, hidden_size: int) -> Json:
    given = request.sampling_params
    params = {name: getattr(given, name) for name in _SAME_IN_BOTH}
    params |= {name: getattr(given, name) or None for name in _UNSET_WHEN_ZERO}  # proto3 cannot tell 0 from unset
    params |= {
        "max_new_tokens": given.max_new_tokens if given.HasField("max_new_tokens") else None,
        "skip_special_tokens": given.skip_special_tokens,
        "stop": list(given.stop),
        "stop_token_ids": list(given.stop_token_ids),
        "logit_bias": dict(given.logit_bias),
        "ebnf": given.ebnf_grammar,
        "custom_params": bool(given.custom_params.fields),
    }
    flat = list(request.input_embeds)
    return {
        "input_ids": None if flat else list(request.tokenized.input_ids),
        "input_embeds": [flat[start : start + hidden_size] for start in range(0, len(flat), hidden_size)] or None,
        "sampling_params": params,
        "rid": request.request_id,
        "return_logprob": request.return_logprob,
        "logprob_start_len": request.logprob_start_len,
        "top_logprobs_num": request.top_logprobs_num,
        "token_ids_logprob": list(request.token_ids_logprob),
        "return_hidden_states": request.return_hidden_states,
        "custom_logit_processor": request.custom_logit_processor,
    }


def chunk(reply: GenerateReply, choice: Choice) -> Any:
    view, first = reply.views[choice.index], choice.first_new_token
    return pb.GenerateStreamChunk(
        token_ids=choice.tokens[first:],
        output_logprobs=_output_logprobs(view, choice, first),
        input_logprobs=_input_logprobs(view, choice) if first == 0 else None,
        hidden_states=array("f", choice.logprobs[-1].hidden_state) if view.with_hidden_states else None,
        **_counts(choice),
    )


def complete(reply: GenerateReply, choice: Choice) -> Any:
    view = reply.views[choice.index]
    states = (*choice.prompt.logprobs, *choice.logprobs) if view.with_hidden_states else ()
    return pb.GenerateComplete(
        output_ids=choice.tokens,
        finish_reason=choice.finish,
        matched_token_id=choice.matched if isinstance(choice.matched, int) else None,
        matched_stop_str=choice.matched if isinstance(choice.matched, str) else None,
        output_logprobs=_output_logprobs(view, choice, 0),
        input_logprobs=_input_logprobs(view, choice),
        all_hidden_states=[
            {"values": array("f", state.hidden_state), "layer": -1, "position": position}
            for position, state in enumerate(states)
        ],
        **_counts(choice),
    )


def _counts(choice: Choice) -> Json:
    counts = {"prompt_tokens": len(choice.request.prompt), "completion_tokens": len(choice.tokens)}
    return {**counts, "cached_tokens": choice.prompt.cached_tokens, "index": choice.index}


def _output_logprobs(view: PromptView, choice: Choice, first: int) -> Json | None:
    if not (view.with_logprobs and view.options):
        return None
    scored, listed = choice.scored_tokens(first), view.options.token_ids
    return {
        "token_ids": [token for token, _ in scored],
        "token_logprobs": [score.chosen for _, score in scored],
        "top_logprobs": [_top(score.top) for _, score in scored if view.options.top],
        "token_ids_logprobs": [
            {"token_ids": listed, "values": score.requested} for score in choice.logprobs[first:] if listed
        ],
    }


def _input_logprobs(view: PromptView, choice: Choice) -> Json | None:
    if not ((scored := view.scored_prompt(choice)) and view.options):
        return None
    return {
        "token_ids": [token for token, _ in scored],
        "token_logprobs": [{"value": score.chosen if score else None} for _, score in scored],
        "top_logprobs": [_top(score.top if score else ()) for _, score in scored if view.options.top],
    }


def _top(entries: Sequence[tuple[int, float]]) -> Json:
    return {"token_ids": [token for token, _ in entries], "values": [logprob for _, logprob in entries]}


async def responses(request: Any, reply: GenerateReply, choice: Choice) -> AsyncIterator[Any]:
    """The messages for the choice's latest output."""
    if request.stream and choice.first_new_token < len(choice.tokens):
        yield pb.GenerateResponse(request_id=request.request_id, chunk=chunk(reply, choice))
    if choice.finish:
        yield pb.GenerateResponse(request_id=request.request_id, complete=complete(reply, choice))
