"""A key or a password goes to the server that it is for, and nowhere else."""

import base64
import os
from pathlib import Path

import pytest

from dflash_train import cli
from tests.trainer.chat_models import chat, save_target, write
from tests.trainer.servers import stand_in

SECRET = "zq7Wx4Kp9Lm2Vt6Rb"
BASIC = base64.b64encode(f"me:{SECRET}".encode()).decode()
# The key, the URL, and what the server must be sent.
PLACES = {
    "key": (SECRET, "http://HOST", f"Bearer {SECRET}"),
    "key from a Windows file": (f"{SECRET}\r", "http://HOST", f"Bearer {SECRET}"),
    "password": ("", f"http://me:{SECRET}@HOST/v1", f"Basic {BASIC}"),
    "query": ("", f"http://HOST/v1?key={SECRET}", None),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def regenerate(tmp_path, target, monkeypatch, capfd, caplog):
    """Gives the exit status and all that was shown, once no output and no file is seen to hold the secret."""
    monkeypatch.setattr("dflash_train.regenerate.endpoint._FIRST_PAUSE", 0.01)
    source = write(tmp_path / "in.jsonl", [chat("One?"), chat("Two?")])

    def run(key, url, flag="--endpoint", timeout=600):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        command = ["regenerate", source, "--target", target, "--output", tmp_path / "out.jsonl", flag, url]
        try:
            status = cli.main([*map(str, command), "--max-new-tokens=2", f"--endpoint-timeout={timeout}"])
        except SystemExit as refusal:
            status = refusal.code
        shown = "".join(capfd.readouterr()) + caplog.text
        folders = tmp_path, Path(os.environ["DFLASH_TRAIN_CACHE"]), Path(target)
        files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
        for content in (shown.encode(), *map(os.fsencode, files), *map(Path.read_bytes, files)):
            assert not any(piece.encode() in content for piece in (SECRET[:8], SECRET[-8:], BASIC[4:-4]))
        return status, shown

    return run


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_used_and_neither_shown_nor_stored(regenerate, place):
    key, url, expected = PLACES[place]
    sent = set()
    with stand_in(lambda number, body: sent.add(body["authorization"])) as (own, _):
        assert regenerate(key, url.replace("HOST", own.removeprefix("http://")))[0] == 0
    assert sent == {expected}


@pytest.mark.parametrize("place", ["key", "password", "query"])
@pytest.mark.parametrize(("after", "status"), [(0, 401), (0, 404), (0, 200), (2, 400), (2, 200), (2, 0)])
def test_a_reply_that_quotes_the_secret_does_not_give_it_away(regenerate, place, after, status):
    key, url, _ = PLACES[place]

    def quoting(number, body):
        text = f"You sent {body['authorization']}, that is {SECRET}, or {SECRET[:12]}..."
        if number > after:
            return (status or 200), ({"error": text} if status else {"choices": [{"text": text}]})
        return None

    with stand_in(quoting) as (own, _):
        status, shown = regenerate(key, url.replace("HOST", own.removeprefix("http://")))
    assert status == 1 and "error: " in shown


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_neither_followed_nor_shown(regenerate, status):
    with stand_in(context=64) as (other, requests):
        location = f"{other}/v1/completions?token={SECRET}"
        with stand_in(lambda number, body: (status, location), location=location) as (url, _):
            result, shown = regenerate(SECRET, url)
    assert (result, "redirects the request" in shown, requests) == (1, True, [])


def test_a_server_that_drops_every_connection_is_named_without_the_secret(regenerate):
    with stand_in(lambda number, body: (0, None)) as (url, _):
        everywhere = url.replace("//", f"//me:{SECRET}@") + f"/{SECRET}/v1?key={SECRET}"
        status, shown = regenerate("", everywhere, timeout=1)
    assert (status, f"{url} did not answer" in shown) == (1, True)


@pytest.mark.parametrize(
    ("key", "url", "flag", "complaint"),
    [
        (f"{SECRET}\n{SECRET}", "http://HOST", "--endpoint", "holds a line break"),
        ("", f"http://me:/{SECRET}@HOST", "--endpoint", "percent-encode"),
        ("", f"me:{SECRET}@HOST", "--endpoint", "is not a URL"),
        ("", f"http://me:{SECRET}@HOST", "--server", "unrecognized arguments"),
    ],
)
def test_a_mistake_is_refused_without_the_secret(regenerate, key, url, flag, complaint):
    with stand_in() as (own, requests):
        status, shown = regenerate(key, url.replace("HOST", own.removeprefix("http://")), flag)
    assert status != 0 and complaint in shown and not requests
