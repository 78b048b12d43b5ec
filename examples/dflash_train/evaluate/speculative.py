"""Decoding one sequence, plainly and with a drafter: greedily, unless there is a `sampler`.

Between rounds the last token of the sequence is the anchor. The target has not seen it yet, so its cache and
the drafter's context both hold exactly the positions before it.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dflash_train.drafter.model import Drafter
from dflash_train.evaluate.choosing import Sampler
from dflash_train.evaluate.sessions import DrafterSession, TargetSession
from dflash_train.evaluate.static import StaticSessions


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # The new ones, with the stop token if there was one.
    rounds: list[int]  # How many each round gave. The first token comes from the prompt and has no round.
    seconds: float  # Spent in the rounds.
    replayed: bool = False  # Whether dropping rejected tokens took second passes of the target.


@torch.no_grad()
def decode_plainly(
    target: Any,
    prompt: Sequence[int],
    limit: int,
    stops: Collection[int],
    static: StaticSessions | None = None,
    sampler: Sampler | None = None,
) -> Decoded:
    """One token a pass, until a token in `stops` or `limit` new tokens."""
    session = static.plain.restart() if static else TargetSession(target)

    def after(tokens: Sequence[int]) -> list[int]:
        picks, _ = session.feed(tokens, picks=1)
        return sampler.choose(session.logits).tolist() if sampler else picks

    tokens = after(prompt)
    start = time.perf_counter()
    while len(tokens) < limit and tokens[-1] not in stops:
        tokens += after(tokens[-1:])
    return Decoded(tokens, [1] * (len(tokens) - 1), time.perf_counter() - start)


@torch.no_grad()
def decode_speculatively(
    target: Any,
    drafter: Drafter,
    prompt: Sequence[int],
    limit: int,
    stops: Collection[int],
    static: StaticSessions | None = None,
    sampler: Sampler | None = None,
) -> Decoded:
    """The tokens of `decode_plainly`, or sampled ones with its distribution, up to a block a pass."""
    verifier = static.verifier.restart() if static else TargetSession(target, drafter.config.target_layer_ids)
    tokens, tapped = verifier.feed(prompt, picks=1)
    if sampler:
        tokens = sampler.choose(verifier.logits).tolist()
    verifier.allow_rollback(drafter.config.block_size)
    start = time.perf_counter()
    proposer = static.proposer.restart(tapped) if static else DrafterSession(drafter, target, tapped, sampler)
    rounds = []
    while len(tokens) < limit and tokens[-1] not in stops:
        block = [tokens[-1], *proposer.propose(tokens[-1])][: limit - len(tokens)]
        picks, tapped = verifier.feed(block, picks=len(block))
        if sampler:
            picks = sampler.verify(verifier.logits, proposer.draft).tolist()
        # Pick k is the target's word on slot k + 1. The first pick that differs becomes the new anchor.
        count = 1
        while count < len(block) and block[count] == picks[count - 1] and block[count] not in stops:
            count += 1
        tokens += picks[:count]
        rounds.append(count)
        verifier.keep(count)
        proposer.extend([states[:count] for states in tapped])
    return Decoded(tokens, rounds, time.perf_counter() - start, verifier.replays)
