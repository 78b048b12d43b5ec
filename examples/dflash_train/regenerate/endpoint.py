"""An engine that asks an OpenAI-compatible server.

It uses /v1/completions and not the chat route, so the prompt is the one built here, and no parser takes the
answer apart. vLLM and SGLang take and return token ids. A server that refuses those is sent plain text.
"""

import json
import logging
import threading
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from urllib3 import PoolManager, ProxyManager, Retry, make_headers
from urllib3.exceptions import HTTPError, ResponseError

from dflash_train.data.chat.template import encodable
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.line import Line, Request
from dflash_train.regenerate.credentials import Address

DEFAULT_CONCURRENCY = 64
_FIRST_CONTACT_SECONDS = 20  # A server that has never answered is more likely mistyped than restarting.
_PROBE_SECONDS = 4
_ABOUT_THE_PROMPT = {400, 413, 422}
_ADVICE = "--endpoint-model names the model, and $OPENAI_API_KEY holds the key"
_FIRST_PAUSE, _DOUBLINGS = 0.25, 5
_WORTH_RETRYING = {408, 409, 425, 429, *range(500, 600)}


def _connections(origin: str, **options: Any) -> PoolManager:
    """Through the proxy that the environment names for `origin`, if it names one."""
    scheme, _, host = origin.partition("://")
    if not (proxy := getproxies().get(scheme)) or proxy_bypass(host):
        return PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    login, _, place = parts.netloc.rpartition("@")
    headers = make_headers(proxy_basic_auth=unquote(login) or None)
    return ProxyManager(f"{parts.scheme}://{place}", proxy_headers=headers, **options)


class Endpoint:
    """One request at a time. Give a pool the same endpoint once for each request that may be under way."""

    capacity = 1

    def __init__(
        self,
        address: Address,
        model: str,
        tokenizer: Any,
        chat: ChatFormat,
        *,
        timeout: float,
        connections: int,
        allows_dropped_tokens: bool,
        tell: Callable[[str], None],
    ) -> None:
        """Makes contact. `timeout` is how long a request may go unanswered, its retries included."""
        self._address, self._origin, self._model = address, address.origin, model
        self._chat, self._timeout, self._tell = chat, timeout, tell
        self._allows_dropped_tokens = allows_dropped_tokens
        logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # It would log the URL's path and query.
        self._http = _connections(address.origin, timeout=timeout, maxsize=connections)
        self._end_of_text = tokenizer.eos_token_id
        # What the server's tokenizer puts before a text: nothing, or a start token.
        self._added = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        self._lock = threading.Lock()  # Guards `_said`.
        self._said: dict[str, float] = {}

        probe = Request(chat.ids("Hello"), 1, ())
        try:
            self._post(self._with_text(probe), Line(), min(timeout, _FIRST_CONTACT_SECONDS))
        except BadRecord as refusal:
            raise UserError(
                f"{self._origin} cannot answer a first word with the model {model!r}: {refusal}; {_ADVICE}"
            ) from None
        try:
            choice, _ = self._post(self._with_ids(probe), Line(), _PROBE_SECONDS)
        except (UserError, BadRecord):  # Servers have many ways to refuse what they do not know.
            choice = {}
        self._takes_ids = bool(choice)
        if choice.get("token_ids") is None:
            tell("The server gives no token ids, so its text is tokenised again here.")

    def context(self) -> int | None:
        """The most tokens in a prompt and its answer, if the server says. vLLM and SGLang do."""
        url, headers = self._address.url("models"), self._address.headers
        try:
            reply = self._http.request("GET", url, headers=headers, retries=False, redirect=False)
            stating = (entry for entry in reply.json()["data"] if entry.get("max_model_len"))
            limits = {entry["id"]: int(entry["max_model_len"]) for entry in stating}
        except (HTTPError, ValueError, LookupError, TypeError, AttributeError):
            return None
        return limits.get(self._model, min(limits.values(), default=None))

    def serve(self, line: Line) -> None:
        while not line.closed.is_set():
            for request in line.take(1):
                try:
                    tokens = self._complete(request, line)
                except BadRecord as refusal:
                    line.report(0, [(request, refusal)])
                else:
                    line.report(len(tokens), [(request, tokens)])

    def _complete(self, request: Request, line: Line) -> list[int]:
        body = self._with_ids(request) if self._takes_ids else self._with_text(request)
        choice, usage = self._post(body, line, self._timeout)
        if usage["prompt_tokens"] not in (0, len(request.prompt)):
            raise UserError(
                f"{self._origin} read a prompt of {len(request.prompt)} tokens as {usage['prompt_tokens']}; "
                "it must serve the model and tokenizer of --target"
            )
        tokens = choice["token_ids"] or self._chat.continuation_ids(encodable(choice["text"]))
        if self._address.is_given_away_by(self._chat.text(tokens)):
            raise BadRecord("the server's answer repeats the key or password that it was sent")
        for index, token in enumerate(tokens):
            if token in request.stops:
                return tokens[: index + 1]
        if choice.get("finish_reason") == "stop":
            ends = (self._chat.end_of_turn, self._end_of_text, *request.stops)
            tokens += [token for token in ends if token in request.stops][:1]
        is_short = len(tokens) < usage["completion_tokens"] - 1
        # A server that takes ids was told to keep special tokens.
        if is_short and not (self._takes_ids or self._allows_dropped_tokens):
            raise BadRecord(
                f"the server wrote {usage['completion_tokens']} tokens and sent the text of {len(tokens)}, "
                "so it may drop special ones; --allow-dropped-tokens keeps such answers"
            )
        return tokens

    def _with_text(self, request: Request) -> dict[str, Any]:
        """OpenAI's own fields only. The server's tokenizer will add the start token again."""
        skipped = len(self._added) if request.prompt[:1] == self._added else 0
        return {
            "model": self._model,
            "prompt": self._chat.text(request.prompt[skipped:]),
            "max_tokens": request.limit,
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
            "top_p": request.top_p,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
        }

    def _with_ids(self, request: Request) -> dict[str, Any]:
        return self._with_text(request) | {
            "prompt": request.prompt,
            "return_token_ids": True,
            "skip_special_tokens": False,
            "stop_token_ids": sorted(request.stops),
            # Left out, these would come from the model's generation_config.json.
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }

    def _post(
        self, body: dict[str, Any], line: Line, patience: float
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The reply's choice and its usage. Failures that may pass are retried for `patience` seconds.

        Raises BadRecord if the server refuses this request, and might take another.
        """
        url, headers = self._address.url("completions"), self._address.headers
        retries = self._retries(line, patience)
        try:
            while True:
                reply = self._http.request(
                    "POST", url, json=body, headers=headers, retries=retries, redirect=False
                )
                choice, usage = self._parse(reply.status, reply.data)
                if choice.get("finish_reason") not in ("abort", "error"):
                    return choice, usage
                retries = retries.increment("POST", error=ResponseError("it gave the request up"))
                retries.sleep()
        except HTTPError as error:
            cause = self._address.hidden(str(getattr(error, "reason", error)))
            raise UserError(
                f"{self._origin} did not answer within {patience:g} s ({cause}); once it is up, "
                "run the command again to continue"
            ) from None

    def _retries(self, line: Line, patience: float) -> Retry:
        deadline, tell = time.monotonic() + patience, self._tell_once
        failed = f"{self._origin} failed"

        class UntilDeadline(Retry):
            def get_backoff_time(self) -> float:
                return _FIRST_PAUSE * float(2 ** min(len(self.history) - 1, _DOUBLINGS))

            def is_exhausted(self) -> bool:
                return line.closed.is_set() or time.monotonic() + self.get_backoff_time() > deadline

            def sleep(self, response: Any = None) -> None:
                last = self.history[-1]
                cause = type(last.error).__name__ if last.error else f"HTTP {last.status}"
                tell(f"{failed} ({cause}); trying again.", every=60)
                line.report(0)
                line.closed.wait(self.get_backoff_time())

        return UntilDeadline(total=None, allowed_methods=None, status_forcelist=_WORTH_RETRYING)

    def _parse(self, status: int, content: bytes) -> tuple[dict[str, Any], dict[str, int]]:
        if status == 200:
            with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                reply = json.loads(content)
                choice, usage = reply["choices"][0], reply.get("usage") or {}
                ids = None if choice.get("token_ids") is None else array("I", choice["token_ids"]).tolist()
                counts = {name: int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")}
                return {**choice, "text": "" + (choice["text"] or ""), "token_ids": ids}, counts
        if 300 <= status < 400:
            raise UserError(
                f"{self._origin} redirects the request (HTTP {status}). The key and the prompts go to "
                "no other address, so give the final one as --endpoint"
            )
        quoted = b"" if status in (401, 403) else content  # What is said of a wrong key tends to quote one.
        said = self._address.hidden(quoted[:1000].decode(errors="replace"))[:300]
        if status == 200:
            raise UserError(f"{self._origin} did not reply with a completion, but with {said!r}")
        cause = f"HTTP {status}: {said!r}" if said else f"HTTP {status}"
        if status in _ABOUT_THE_PROMPT:
            raise BadRecord(f"the server refused it ({cause})")
        raise UserError(
            f"{self._origin} refused a request for the model {self._model!r} ({cause}); {_ADVICE}"
        )

    def _tell_once(self, text: str, every: float = float("inf")) -> None:
        with self._lock:
            if text in self._said and time.monotonic() - self._said[text] < every:
                return
            self._said[text] = time.monotonic()
        self._tell(text)
