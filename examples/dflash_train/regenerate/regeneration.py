"""Rewriting a whole data set's answers, in a way that survives being stopped."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dflash_train.data.chat.templating import prompt_crc
from dflash_train.data.records.messages import Message
from dflash_train.data.records.parsing import Conversation, convert_records
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.pool import Pool, Task
from dflash_train.regenerate.answers import Answerer, Prompter
from dflash_train.regenerate.journal import Journal

_DIGEST = 8


class _Input(NamedTuple):
    place: int  # Among all the records of the files, bad ones too.
    digests: bytes
    prompt_crc: int | None


def _digests(others: dict[str, Any], messages: list[Message]) -> bytes:
    """What ties a line of the output to its record, from the surest sign to the least.

    That is all that rewriting keeps; then the messages among it; then ever fewer of those, for a conversation
    that ended early.
    """
    running, digests = hashlib.blake2b(digest_size=_DIGEST), []
    kept = [
        (m["role"], m["content"], m.get("tool_calls"))
        for m in messages
        if m["role"] != "assistant" or "tool_calls" in m
    ]
    for part in (*kept, others):
        running.update(json.dumps(part, sort_keys=True, default=str).encode())
        digests.append(running.digest())
    return b"".join(reversed(digests))


class Regeneration:
    """The conversations to rewrite. Creating it reads and checks them all, before any model has to load.

    Attributes:
        report: The records read, and the bad ones that were skipped.
        refused: As bad records, those that turned out to get no answer.
        total: Conversations to rewrite.
    """

    def __init__(
        self,
        files: list[Path],
        prompter: Prompter,
        *,
        skip_bad_records: bool,
        rules: Rules = DEFAULT_RULES,
        limit: int | None = None,
    ) -> None:
        self._files, self._rules = files, rules
        self.report, self.refused = Report(), Report()

        def check(value: Any) -> _Input:
            conversation = rules.conversation(value, self.report)
            prompt = prompter.check(conversation)
            if prompt is None and not (
                rules.keeps_calls and any("tool_calls" in m for m in conversation.messages)
            ):
                raise BadRecord("it has no question for the target to answer")
            digests = _digests(rules.other_fields(value, conversation), conversation.messages)
            return _Input(self.report.records, digests, None if prompt is None else prompt_crc(prompt))

        found = convert_records(files, check, self.report, skip_bad_records=skip_bad_records, read=rules.read)
        self._pending = {number: checked for number, (_, checked) in enumerate(islice(found, limit))}
        self.total = len(self._pending)
        if not self.total:
            raise UserError("\n".join(["the data has no usable conversation.", *self.report.notes()]))

    def pass_over(self, journal: Journal, *, same_prompts: bool) -> None:
        """Find the record that each line of `journal` answers, by its content. Only the rest will be run.

        With `same_prompts`, a line must also have been generated from the prompt that its record has now.
        """
        lines: defaultdict[bytes, deque[int]] = defaultdict(deque)
        unmatched: dict[int, set[int]] = {}
        for line, record in journal.records():
            messages = record.pop("messages")
            digests = _digests(record, messages)
            lines[digests[:_DIGEST]].append(line)
            lines[digests[_DIGEST : 2 * _DIGEST]].append(line)
            unmatched[line] = {message["prompt_crc"] for message in messages if "prompt_crc" in message}
        for start in range(0, max(len(given.digests) for given in self._pending.values()), _DIGEST):
            for number, given in list(self._pending.items()) if unmatched else ():
                candidates = lines.get(given.digests[start : start + _DIGEST])
                while candidates and candidates[0] not in unmatched:
                    candidates.popleft()
                if not candidates:
                    continue
                prompts = unmatched.pop(candidates[0])
                if same_prompts and prompts and given.prompt_crc not in (*prompts, None):
                    raise UserError(
                        f"{journal.path}:{candidates[0]} was generated from another prompt than its record "
                        "gives now, so the chat template or the tokenizer has changed; "
                        "choose another --output"
                    )
                del self._pending[number]
        if unmatched:
            raise UserError(
                f"{journal.path}:{min(unmatched)} answers no record of this input; repeat the earlier "
                "command with its input and at least its --limit, or choose another --output"
            )

    def run(self, answerer: Answerer, pool: Pool, journal: Journal) -> Iterator[int]:
        """Appends the conversations that `journal` lacks, in order, each with its record's other fields.

        Yields now and then how many are dealt with.
        """
        begun: deque[tuple[str, dict[str, Any]]] = deque()

        def tasks() -> Iterator[Task[list[Message] | BadRecord]]:
            numbers = {given.place: number for number, given in self._pending.items()}
            entries = (entry for path in self._files for entry in self._rules.read(path))
            for place, (where, value) in enumerate(islice(entries, max(numbers)), start=1):
                if place in numbers:
                    begun.append((where, self._unchanged(where, value, self._pending[numbers[place]])))
                    yield answerer.task(numbers[place], self._rules.conversation(value))

        with closing(pool.run(tasks())) as batches:
            for batch in batches:
                records = []
                for result in batch:
                    where, others = begun.popleft()
                    if isinstance(result, BadRecord):
                        self.refused.add_bad(f"{where}: {result}")
                    else:
                        records.append(others | {"messages": result})
                journal.append(records)
                yield journal.done + self.refused.bad_records

    def _unchanged(self, where: str, value: Any, checked: _Input) -> dict[str, Any]:
        """The other fields of a record, if it is still the one that was `checked`."""
        with suppress(BadRecord):
            conversation: Conversation = self._rules.conversation(value)
            others = self._rules.other_fields(value, conversation)
            if _digests(others, conversation.messages) == checked.digests:
                return others
        raise UserError(f"{where} has changed since the job began; run the command again to continue")
