"""An engine that asks an OpenAI-compatible server.

It uses /v1/completions and not the chat route, so the prompt is the one built here, and no parser takes the
answer apart. vLLM and SGLang take and return token ids. A server that refuses those is sent plain text.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from urllib3 import PoolManager, Retry
from urllib3.exceptions import MaxRetryError, ResponseError

from dflash_train.data.chat.templating import ChatFormat
from dflash_train.errors import UserError
from dflash_train.inference.line import Line, Request

DEFAULT_CONCURRENCY = 64
_FIRST_CONTACT_SECONDS = 20  # A server that has never answered is more likely mistyped than restarting.
_FIRST_PAUSE, _DOUBLINGS = 0.25, 5
_WORTH_RETRYING = {408, 409, 425, 429, *range(500, 600)}


class Endpoint:
    """One request at a time. Give a pool the same endpoint once for each request that may be under way."""

    capacity = 1

    def __init__(
        self,
        url: str,
        model: str,
        tokenizer: Any,
        chat: ChatFormat,
        timeout: float,
        tell: Callable[[str], None],
    ) -> None:
        """Makes contact. `timeout` is how long a request may go unanswered, its retries included."""
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self._url, self._model = f"{base}/v1/completions", model
        self._chat, self._timeout, self._tell = chat, timeout, tell
        self._http = PoolManager(timeout=timeout)
        self._end_of_text = tokenizer.eos_token_id
        # What the server's tokenizer puts before a text: nothing, or a start token.
        self._added = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        self._lock = threading.Lock()  # Guards `_said`.
        self._said: dict[str, float] = {}

        probe = Request(chat.ids("Hello"), 1, ())
        self._post(self._with_text(probe), Line(), min(timeout, _FIRST_CONTACT_SECONDS))
        try:
            choice, _ = self._post(self._with_ids(probe), Line(), 4)
        except UserError:  # Servers have many ways to refuse what they do not know.
            choice = {}
        self._takes_ids = bool(choice)
        if choice.get("token_ids") is None:
            tell("The server gives no token ids, so its text is tokenised again here.")

    def serve(self, line: Line) -> None:
        while not line.closed.is_set():
            for request in line.take(1):
                tokens = self._complete(request, line)
                line.report(len(tokens), [(request, tokens)])

    def _complete(self, request: Request, line: Line) -> list[int]:
        body = self._with_ids(request) if self._takes_ids else self._with_text(request)
        choice, usage = self._post(body, line, self._timeout)
        if usage.get("prompt_tokens") not in (None, 0, len(request.prompt)):
            raise UserError(
                f"{self._url} read a prompt of {len(request.prompt)} tokens as {usage['prompt_tokens']}; "
                "it must serve the model and tokenizer of --target"
            )
        tokens = list(choice.get("token_ids") or self._chat.continuation_ids(choice["text"]))
        for index, token in enumerate(tokens):
            if token in request.stops:
                return tokens[: index + 1]
        if choice.get("finish_reason") == "stop":
            ends = (self._chat.end_of_turn, self._end_of_text, *request.stops)
            tokens += [token for token in ends if token in request.stops][:1]
        if len(tokens) < (usage.get("completion_tokens") or 0) - 1:
            self._tell_once("Some answers have fewer tokens than the server wrote; it may drop special ones.")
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
            "top_p": 1.0,
            "frequency_penalty": 0.0,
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
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The reply's choice and its usage. Failures that may pass are retried for `patience` seconds."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        retries = self._retries(line, patience)
        try:
            while True:
                reply = self._http.request(
                    "POST", self._url, json=body, headers=headers, retries=retries, redirect=False
                )
                if reply.status != 200:
                    raise UserError(
                        f"{self._url} refused a request for the model {self._model!r} (HTTP {reply.status}: "
                        f"{reply.data[:300]!r}); --endpoint-model names the model, and "
                        "$OPENAI_API_KEY holds the key"
                    )
                choice, usage = self._parse(reply.data)
                if choice.get("finish_reason") not in ("abort", "error"):
                    return choice, usage
                retries = retries.increment("POST", error=ResponseError("it gave the request up"))
                retries.sleep()
        except MaxRetryError as error:
            raise UserError(
                f"{self._url} did not answer within {patience:g} s ({error.reason}); once it is up, "
                "run the command again to continue"
            ) from None

    def _retries(self, line: Line, patience: float) -> Retry:
        deadline, tell = time.monotonic() + patience, self._tell_once
        failed = f"{self._url} failed"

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

    def _parse(self, content: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            reply = json.loads(content)
            choice = reply["choices"][0]
            return {**choice, "text": choice["text"] or ""}, dict(reply.get("usage") or {})
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{self._url} did not reply with a completion, but with {content[:200]!r}"
            ) from None

    def _tell_once(self, text: str, every: float = float("inf")) -> None:
        with self._lock:
            if text in self._said and time.monotonic() - self._said[text] < every:
                return
            self._said[text] = time.monotonic()
        self._tell(text)
