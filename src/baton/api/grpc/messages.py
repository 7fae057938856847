"""Converts between the gRPC service's messages and SGLang's native API."""

from array import array
from collections.abc import AsyncIterator, Sequence
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from baton.api.reply import Json
from baton.api.sglang.reply import GenerateReply, PromptView
from baton.engine.choice import Choice
from baton.runtime.tasks import TimeSlice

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


async def responses(request: Any, reply: GenerateReply, choice: Choice) -> AsyncIterator[Any]:
    """The messages for the choice's latest output."""
    view = reply.views[choice.index]
    if request.stream and (first := choice.first_new_token) < len(choice.tokens):
        state = array("f", choice.logprobs[-1].hidden_state) if view.with_hidden_states else None
        chunk = {"token_ids": choice.tokens[first:], "hidden_states": state, **_counts(choice)}
        response = pb.GenerateResponse(request_id=request.request_id, chunk=chunk)
        await _add_logprobs(response.chunk, view, choice, first)
        yield response
    if choice.finish:
        complete = {
            "output_ids": choice.tokens,
            "finish_reason": choice.finish,
            "matched_token_id": choice.matched if isinstance(choice.matched, int) else None,
            "matched_stop_str": choice.matched if isinstance(choice.matched, str) else None,
            **_counts(choice),
        }
        response = pb.GenerateResponse(request_id=request.request_id, complete=complete)
        await _add_logprobs(response.complete, view, choice, 0)
        if view.with_hidden_states:
            await _add_hidden_states(response.complete, choice)
        choice.forget_scores()
        yield response


def _counts(choice: Choice) -> Json:
    counts = {"prompt_tokens": len(choice.request.prompt), "completion_tokens": len(choice.tokens)}
    return {**counts, "cached_tokens": choice.prompt.cached_tokens, "index": choice.index}


async def _add_logprobs(message: Any, view: PromptView, choice: Choice, first: int) -> None:
    """The logprobs of the tokens from `first` on. The prompt's go with the first token."""
    if not (view.with_logprobs and view.options):
        return
    options, time_slice, of_output = view.options, TimeSlice(), message.output_logprobs
    of_output.SetInParent()
    for token, score in choice.scored_tokens(first):
        of_output.token_ids.append(token)
        of_output.token_logprobs.append(score.chosen)
        if options.top:
            of_output.top_logprobs.add(**_top(score.top))
        await time_slice.yield_if_spent()
    for score in choice.logprobs[first:] if options.token_ids else ():
        of_output.token_ids_logprobs.add(token_ids=options.token_ids, values=score.requested)
        await time_slice.yield_if_spent()
    for token, prompt_score in view.scored_prompt(choice) if first == 0 else ():
        message.input_logprobs.token_ids.append(token)
        message.input_logprobs.token_logprobs.add(value=prompt_score.chosen if prompt_score else None)
        if options.top:
            message.input_logprobs.top_logprobs.add(**_top(prompt_score.top if prompt_score else ()))
        await time_slice.yield_if_spent()


async def _add_hidden_states(message: Any, choice: Choice) -> None:
    time_slice = TimeSlice()
    for position, score in enumerate((*choice.prompt.logprobs, *choice.logprobs)):
        message.all_hidden_states.add(values=array("f", score.hidden_state), layer=-1, position=position)
        await time_slice.yield_if_spent()


def _top(entries: Sequence[tuple[int, float]]) -> Json:
    return {"token_ids": [token for token, _ in entries], "values": [logprob for _, logprob in entries]}
