"""A server's address and the secrets that go with it. Only `origin` may be shown or stored."""

import os
from urllib.parse import parse_qsl, unquote, urlsplit

from urllib3 import make_headers

from dflash_train.errors import UserError

# So many characters in a row give a secret away, even if a server has cut it short or escaped the rest.
_TELLING = 8


class Address:
    """Attributes:
    origin: The scheme, host and port.
    headers: What to send to that origin, and to no other.
    """

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            fits = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            fits = False
        # An unescaped / in a password would make the user's name the host.
        if not fits or "@" in parts.path + parts.query + parts.fragment:
            raise UserError(
                "--endpoint is not a URL such as http://localhost:8000/v1; percent-encode a password in it"
            )
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._path = (
            parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        )
        self._query = f"?{parts.query}" if parts.query else ""
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        self.headers: dict[str, str] = {}
        if user or password:
            self.headers = make_headers(basic_auth=f"{user}:{password}".encode().decode("latin-1"))
        elif not (key.isascii() and key.isprintable()):
            raise UserError("$OPENAI_API_KEY holds a line break, or another character that no key has")
        elif key:
            self.headers = {"authorization": f"Bearer {key}"}
        secrets = [
            key,
            password or user,
            parts.password or "",
            self.headers.get("authorization", "").partition(" ")[2],
        ]
        secrets += [value for _, value in parse_qsl(parts.query)]
        self._secrets = list(filter(None, secrets))

    def url(self, route: str) -> str:
        return f"{self.origin}{self._path}/v1/{route}{self._query}"

    def hidden(self, text: str) -> str:
        """A server's or a library's `text`, with stars for whatever it repeats of a secret."""
        shown = list(text)
        for secret in filter(None, [*self._secrets, self._path, self._query]):
            size = min(len(secret), _TELLING)
            pieces = {secret[start : start + size] for start in range(len(secret) - size + 1)}
            for start in range(len(text)):
                if text[start : start + size] in pieces:
                    shown[start : start + size] = "*" * size
        return "".join(shown)

    def is_given_away_by(self, answer: str) -> bool:
        """A short key, such as vLLM's usual EMPTY, is a word that any answer may have."""
        return any(secret in answer for secret in self._secrets if len(secret) >= _TELLING)
