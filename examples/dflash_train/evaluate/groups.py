"""The figures of some prompts: all of them, those of a category, or those of similar length."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash_train.evaluate.speculative import Decoded

_SHORT_PROMPT = 128


@dataclass(frozen=True)
class Group:
    name: str
    prompts: int
    rounds: int
    #: Both are None if every answer ended with its first token.
    acceptance_length: float | None
    speedup: float | None


def acceptance_length(results: Sequence[Decoded]) -> float:
    return fmean(fmean(result.rounds) for result in results if result.rounds)


def tokens_per_second(results: Sequence[Decoded]) -> float:
    return sum(sum(result.rounds) for result in results) / sum(result.seconds for result in results)


def length_range(tokens: int) -> str:
    """The name of a prompt's range of lengths. Each range ends at four times the end of the one before."""
    start, stop = 1, _SHORT_PROMPT
    while tokens >= stop:
        start, stop = stop, 4 * stop
    return f"{start}-{stop - 1}"


def grouped(
    members: Sequence[tuple[int, str]], drafted: Sequence[Decoded], plain: Sequence[Decoded]
) -> list[Group]:
    """`members` are pairs of a prompt's index and its group's name. Groups come in the order of these."""
    indices: dict[str, list[int]] = {}
    for index, name in members:
        indices.setdefault(name, []).append(index)
    return [
        _group(name, [drafted[index] for index in chosen], [plain[index] for index in chosen])
        for name, chosen in indices.items()
    ]


def _group(name: str, drafted: Sequence[Decoded], plain: Sequence[Decoded]) -> Group:
    rounds = sum(len(result.rounds) for result in drafted)
    if not (rounds and any(result.rounds for result in plain)):
        return Group(name, len(drafted), rounds, None, None)
    speedup = tokens_per_second(drafted) / tokens_per_second(plain)
    return Group(name, len(drafted), rounds, acceptance_length(drafted), speedup)
