"""`/v1/chat/completions`: from a request to a conversation."""

from baton.api.call import CallContext
from baton.api.chat.choices import chat_choices
from baton.api.chat.conversation import Conversation, ImagePart, Message, Part, Role, Tool, ToolCall, ToolChoice
from baton.api.chat.prompt import reasoning_variables
from baton.api.constraints import requested_grammar
from baton.api.openai.chat_body import (
    AllowedTools,
    ChatBody,
    ChatFields,
    ChatMessage,
    ContentPart,
    ImageUrl,
    MessageToolCall,
    NamedTool,
)
from baton.api.openai.chat_reply import ChatReply
from baton.core.step import LogprobOptions
from baton.errors import RequestError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


async def prepare(body: ChatBody, call: CallContext) -> ChatReply:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
    choices = await chat_choices(
        conversation_of(body, call),
        body,
        call,
        requested_grammar(body),
        logprobs=LogprobOptions(body.top_logprobs or 0) if body.logprobs else None,
        keeps_markup=body.separate_reasoning is False,
        prediction=_predicted_text(body.prediction),
    )
    return ChatReply(body, call, choices)


def conversation_of(body: ChatBody | ChatFields, call: CallContext) -> Conversation:
    messages, effort = list(map(_message, body.messages or ())), body.reasoning_effort
    if body.continue_final_message and messages[-1].role != "assistant":
        raise RequestError("continue_final_message needs the assistant's message last", field="continue_final_message")
    variables = reasoning_variables(call.model, effort, effort != "none") if effort else {}
    if effort and effort != "none" and not variables:
        raise RequestError("reasoning_effort means nothing to this model's chat template", field="reasoning_effort")
    functions = [tool.function for tool in body.tools or ()]
    return Conversation(
        "messages",
        messages,
        [Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions],
        _tool_choice(body),
        continues_last=bool(body.continue_final_message),
        variables=variables | (body.chat_template_kwargs or {}),
    )


def _predicted_text(prediction: object) -> str:
    match prediction:
        case {"content": str(text)}:
            return text
        case {"content": list(parts)}:
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""


def _message(message: ChatMessage) -> Message:
    content = message.content or message.refusal or ""
    calls = [MessageToolCall(message.function_call)] if message.function_call else message.tool_calls or ()
    return Message(
        ROLES[message.role],
        [content] if isinstance(content, str) else list(map(_part, content)),
        [reasoning] if (reasoning := message.reasoning_content or message.reasoning) else [],
        [
            ToolCall(call.id, call.function.name, call.function.arguments or {})
            for call in calls
            if message.role == "assistant"
        ],
        message.tool_call_id,
        message.name,
    )


def _part(part: ContentPart) -> Part:
    if part.type != "image_url":
        return part.text or part.refusal
    if not (source := part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url):
        raise RequestError("messages has an image_url part with no image_url.url", field="messages")
    return ImagePart(source)


def _tool_choice(body: ChatBody | ChatFields) -> ToolChoice:
    allows_parallel = body.parallel_tool_calls is not False
    match body.tool_choice:
        case NamedTool(function):
            return ToolChoice("required", [function.name], allows_parallel=False)
        case AllowedTools(subset):
            return ToolChoice(subset.mode, [tool.function.name for tool in subset.tools], allows_parallel)
        case mode:
            return ToolChoice(mode or "auto", None, allows_parallel)
