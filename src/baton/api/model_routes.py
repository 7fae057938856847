"""The routes that run the model: the type of each one's body, and what prepares its reply."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from baton.api import embeddings, scoring
from baton.api.anthropic import messages
from baton.api.anthropic.messages_body import MessagesBody
from baton.api.call import CallContext
from baton.api.openai import chat, completions, responses
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.responses_body import ResponsesBody
from baton.api.reply import Reply
from baton.api.sglang import generate

MODEL_ROUTES: dict[str, tuple[type[Struct], Callable[[Any, CallContext], Awaitable[Reply]]]] = {
    "/v1/chat/completions": (ChatBody, chat.prepare),
    "/v1/responses": (ResponsesBody, responses.prepare),
    "/v1/messages": (MessagesBody, messages.prepare),
    "/v1/completions": (completions.CompletionBody, completions.prepare),
    "/v1/embeddings": (embeddings.EmbeddingBody, embeddings.prepare_openai),
    "/v1/rerank": (scoring.RerankBody, scoring.prepare_rerank),
    "/v1/score": (scoring.ScoreBody, scoring.prepare_score),
    "/v1/classify": (scoring.ClassifyBody, scoring.prepare_classify),
    "/generate": (generate.GenerateBody, generate.prepare),
    "/encode": (embeddings.EncodeBody, embeddings.prepare_native),
}
