"""Routes that replace and read the weights, and release and resume memory."""

from baton.api.service import Service
from baton.routes import Route


def routes(service: Service) -> list[Route]:
    return []
