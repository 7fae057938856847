"""Routes that load and unload LoRA adapters."""

from baton.api.service import Service
from baton.routes import Route


def routes(service: Service) -> list[Route]:
    return []
