"""A small blocking client of any OpenAI-compatible server, for the commands that talk to one."""

import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from baton.errors import RequestError, SetupError, error_message
from baton.runtime import net
from baton.runtime.tls import require_https

TIMEOUT_S = 1800.0


def ends_stream(line: bytes) -> bool:
    return line.startswith(b"data:") and line[5:].strip() == b"[DONE]"


def read_event(line: bytes) -> dict[str, Any] | None:
    """The event on one line of a stream, if it holds one."""
    if not line.startswith(b"data:"):
        return None
    try:
        event = json.loads(data := line[5:])
    except ValueError:
        event = None
    if not isinstance(event, dict) or "error" in event:
        raise RequestError(error_message(data), status=500)
    return event


class Client:
    def __init__(self, url: str, api_key: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        self.headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.url = url.rstrip("/").removesuffix("/v1")
        net.host_of(self.url)
        if tls:
            require_https(self.url)
        self.tls = tls
        self._address = urlsplit(self.url)

    def model_name(self) -> str:
        try:
            return str(self.get("/v1/models")["data"][0]["id"])
        except RequestError as error:
            raise self.explain(error) from None
        except (ValueError, LookupError, TypeError):
            raise SetupError(f"{self.url} lists no model; pass the --url of an OpenAI-compatible server") from None

    def get(self, path: str) -> Any:
        with self._call("GET", path) as response:
            return json.load(response)

    def check(self, path: str) -> None:
        """Call a route that replies with a status only, and raise if it is not 200."""
        with self._call("GET", path):
            pass

    def explain(self, error: RequestError) -> SetupError:
        """Turn a failed first call into an error with a remedy."""
        if error.status == 502 and "; " in error.message:  # a failure of TLS names its own
            return SetupError(error.message)
        remedy = "pass it as --api-key" if error.status == 401 else "start one with `baton up`, or pass its --url"
        return SetupError(f"{error.message}; {remedy}")

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._call("POST", path, {**body, "stream": True}) as response:
            for line in response:
                if ends_stream(line):
                    return
                if (event := read_event(line)) is not None:
                    yield event
        raise RequestError(f"the stream from {self.url} broke off", status=502)

    @contextmanager
    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(self._connection()) as connection:
                connection.request(method, self._address.path + path, json.dumps(body) if body else None, self.headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise RequestError(error_message(response.read()), status=response.status)
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise RequestError(f"cannot talk to {self.url}: {net.describe_call(error, self.url)}", status=502) from None

    def _connection(self) -> http.client.HTTPConnection:
        if self._address.scheme == "https":
            return http.client.HTTPSConnection(self._address.netloc, timeout=TIMEOUT_S, context=self.tls)
        return http.client.HTTPConnection(self._address.netloc, timeout=TIMEOUT_S)
