"""Finding the date that a chat template showed in a run of release 0.1, which did not record it."""

import dataclasses
import datetime
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

from dflash_train.config import RunConfig
from dflash_train.data.corpus import load_corpus

_DAYS_BACK = 366
_SEARCH_SECONDS = 300


def recover_date(
    run: RunConfig,
    tokenizer: Any,
    vocab_size: int,
    fingerprint: str,
    times: Iterable[float],
    tell: Callable[[str], None],
) -> RunConfig | None:
    """`run` with the date that gives its samples this `fingerprint`.

    The days of `times`, when the run's files were written, are always tried; others while time lasts.
    """
    likely = sorted({datetime.date.fromtimestamp(moment) for moment in times})
    # From the next day, which it may already be in the time zone where the run began.
    others = [
        day - datetime.timedelta(days=back)
        for back in range(-1, _DAYS_BACK)
        for day in (*likely, datetime.date.today())
    ]
    tell("The chat template shows the date; looking for the day on which this run began.")
    deadline = time.monotonic() + _SEARCH_SECONDS
    for day in dict.fromkeys(likely + others):
        if day not in likely and time.monotonic() > deadline:
            break
        dated = dataclasses.replace(run.data, date=day.isoformat())
        with tempfile.TemporaryDirectory() as scratch:
            trial = dataclasses.replace(run, data=dataclasses.replace(dated, cache_dir=scratch))
            if load_corpus(trial, tokenizer, vocab_size).fingerprint == fingerprint:
                return dataclasses.replace(run, data=dated)
    return None
