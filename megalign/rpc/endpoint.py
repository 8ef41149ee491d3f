"""Make HTTP calls to one server, with a timeout and a bounded number of retries."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from megalign.errors import MegalignError, WorkerError, first_line
from megalign.platform import signals
from megalign.rpc.protocol import TOKEN, authorization
from megalign.run_context import RunContext

CONNECT_TIMEOUT_SECONDS = 10
KEEP_ALIVE_SECONDS = 2
"""How long an idle connection is reused. vLLM and SGLang close it after 5, which could hit a request on its way."""
FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30


class ServerUnavailableError(WorkerError):
    """A temporary failure: the same call may succeed if it is retried."""


class InputRefusedError(WorkerError):
    """The server works, but cannot use what this call has sent it."""


class NotFoundError(WorkerError):
    """The server does not have the route, or the model that the call names."""


ERRORS: dict[int, type[WorkerError]] = {
    **dict.fromkeys((408, 429), ServerUnavailableError),
    **dict.fromkeys((400, 413, 422), InputRefusedError),
    404: NotFoundError,
}
"""The error that each HTTP status below 500 raises, unless that is a plain `WorkerError`."""


@dataclass(frozen=True)
class ApiKey:
    """The bearer token of a server that is not one of ours, and therefore must not get `MEGALIGN_TOKEN`."""

    token: str | None = field(repr=False)
    advice: str
    """What to tell the user if the server refuses it."""


class Endpoint:
    """The HTTP client for one server.

    It uses no proxy and follows no redirect, so the bearer token is sent to this address only.
    """

    def __init__(
        self, url: str, section: str, timeout: float, retries: int, context: RunContext, key: ApiKey | None = None
    ) -> None:
        """Create a client. `section` names the settings section of `timeout` and `retries`, for error messages."""
        self.url, self.section, self.timeout, self.retries, self.context = url, section, timeout, retries, context
        self.is_down = False
        self.auth_header = (key.token and f"Bearer {key.token}") if key else authorization()
        self.auth_advice = key.advice if key else f"is {TOKEN} the same on both sides?"
        self.client = httpx2.Client(
            base_url=url,
            headers={"Authorization": self.auth_header} if self.auth_header else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT_SECONDS)),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
            trust_env=False,
        )

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Send one request. Raise `ServerUnavailableError` if a retry may help, and otherwise `WorkerError`."""
        try:
            with self.client.stream(method, path, **options) as response:
                if response.is_success:
                    response.read()
                    return response
                # A reply that is not read to its end closes the connection. After an unhandled error, uvicorn closes
                # it too, but without saying so, and our next request on it would fail.
                text = next(response.iter_text(), "")
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise ServerUnavailableError(
                f"{self.url} gave no answer in {self.timeout:g} s ({self.section}.timeout)"
            ) from None
        except httpx2.RequestError as error:
            reason = self.without_token(first_line(error))
            raise ServerUnavailableError(f"{self.url} cannot be reached ({reason})") from None
        error_type = (
            ServerUnavailableError if response.is_server_error else ERRORS.get(response.status_code, WorkerError)
        )
        advice = f"; {self.auth_advice}" if response.status_code in (401, 403) else ""
        raise error_type(f"{self.url}{path} answered {response.status_code}: {self._error_text(text)}{advice}")

    def get(self, path: str) -> Any:
        return self.request("GET", path).json()

    def post(self, path: str, body: object = None) -> Any:
        return self.request("POST", path, json=body or {}).json()

    def with_retries[T](self, work: Callable[[], T], cancelled: threading.Event | None = None) -> T:
        """Call `work`, and retry with exponential backoff while the server is unavailable.

        A caller that handles stop signals itself passes the event `cancelled`, and sets it to end the retries. Without
        that event, the retries end once the process has received a stop signal.
        """
        attempt = 0
        while True:
            try:
                with self.reporting_malformed_replies():
                    result = work()
                self.is_down = False
                return result
            except ServerUnavailableError as error:
                if attempt == self.retries:
                    raise WorkerError(f"{error}, after {attempt} retries ({self.section}.retries)") from None
                self.warn(f"{error}; trying again")
                backoff = min(FIRST_BACKOFF_SECONDS * 2**attempt, MAX_BACKOFF_SECONDS)
                if (cancelled or threading.Event()).wait(backoff):
                    raise
                if not cancelled and (signal := signals.received()):
                    raise WorkerError(f"{error}, and the run received {signal.name}") from None
            attempt += 1

    def warn(self, text: str) -> None:
        """Print a warning, unless one has been printed since the last successful call."""
        if not self.is_down:
            self.context.print(f"warning: {text}")
        self.is_down = True

    def without_token(self, text: str) -> str:
        """Return a text from the server, with the bearer token removed in case the server has repeated it."""
        return text.replace(self.auth_header.partition(" ")[2], "...") if self.auth_header else text

    def close(self) -> None:
        self.client.close()

    @contextmanager
    def reporting_malformed_replies(self) -> Iterator[None]:
        """Turn the errors of parsing an unexpected reply into a `WorkerError` that names the server."""
        try:
            yield
        except MegalignError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise WorkerError(f"{self.url} sent a reply in an unexpected format ({reason})") from None

    def _error_text(self, text: str) -> str:
        """Return the server's error message as one short printable line, with the bearer token removed."""
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"])
        text = self.without_token(text)
        return " ".join("".join(each if each.isprintable() else " " for each in text[:400]).split())
