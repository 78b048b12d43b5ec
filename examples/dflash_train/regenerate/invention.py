"""Questions that the target writes itself, by continuing the start of a user's turn."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count

from dflash_train.data.chat.template import PLACEHOLDER
from dflash_train.data.records.parsing import Conversation
from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.line import Request
from dflash_train.inference.pool import Pool, Task
from dflash_train.regenerate.answers import Prompter, derived_seed
from dflash_train.regenerate.journal import Journal

_LONGEST_QUESTION = 256
_MOST_FAILURES_IN_A_ROW = 1000


class Inventor:
    """Begins its questions with each of `starts` in turn, which steers what they are about.

    Attributes:
        dropped: Draws that repeated a question, were empty, or did not end.
    """

    def __init__(
        self,
        prompter: Prompter,
        stops: set[int],
        temperature: float,
        seed: int,
        starts: Sequence[str] = ("",),
    ) -> None:
        self.dropped = 0
        self._prompter, self._temperature, self._seed = prompter, temperature, seed
        chat = prompter.chat
        text = chat.template([{"role": "user", "content": PLACEHOLDER}], prompt=True)
        opening, _, self._closing = text.partition(PLACEHOLDER)
        # A space at the end belongs to the next token.
        self._prompts = [chat.ids((opening + start).rstrip(" ")) for start in starts]
        self._opening = chat.text(chat.ids(opening.rstrip(" ")))
        self._limit = min(_LONGEST_QUESTION, prompter.context - max(map(len, self._prompts)))
        if not all(self._prompts) or self._limit < 1:
            raise UserError("--invent needs a chat template that opens the user's turn, within the context")
        # A question ends at the special token that follows it in the template, or where an answer would.
        self._stops = stops | set([token for token in chat.ids(self._closing) if token in chat.markers][:1])

    def run(self, pool: Pool, journal: Journal, total: int) -> Iterator[int]:
        """Appends new questions to `journal` until it has `total`. Yields now and then how many it has."""
        seen, first = set(), 0
        for _, record in journal.records():
            seen.add(_identity(record["messages"][0]["content"]))
            first = max(first, record["draw"] + 1)
        failures = 0
        with closing(pool.run(map(self._draw, count(first)))) as batches:
            for batch in batches:
                records = []
                for number, question in batch:
                    if len(seen) == total:
                        break
                    if question and _identity(question) not in seen:
                        seen.add(_identity(question))
                        records.append({"draw": number, "messages": [{"role": "user", "content": question}]})
                        failures = 0
                    else:
                        self.dropped += 1
                        failures += 1
                journal.append(records)
                yield journal.done
                if journal.done >= total:
                    return
                if failures >= _MOST_FAILURES_IN_A_ROW:
                    raise UserError(
                        f"the target wrote {journal.done:,} different questions, and then no new one in "
                        f"{failures:,} tries; raise --invent-temperature or lower --invent"
                    )

    def _draw(self, number: int) -> Task[tuple[int, str]]:
        """The question, or "" if it is unusable."""
        chat = self._prompter.chat
        seed = derived_seed(self._seed, "question", number)
        prompt = self._prompts[number % len(self._prompts)]
        try:
            tokens = yield Request(prompt, self._limit, self._stops, self._temperature, seed)
        except BadRecord:
            return number, ""
        stopped = tokens[-1:] and tokens[-1] in self._stops
        text = chat.text(prompt + (tokens[:-1] if stopped else tokens))[len(self._opening) :]
        question, closed, _ = text.partition(self._closing.strip() or PLACEHOLDER)
        if not (stopped or closed):
            return number, ""
        try:
            self._prompter.check(Conversation([{"role": "user", "content": question.strip()}]))
        except BadRecord:
            return number, ""
        return number, question.strip()


def _identity(question: str) -> str:
    """Questions that differ only in case or spacing are the same."""
    return " ".join(question.casefold().split())
