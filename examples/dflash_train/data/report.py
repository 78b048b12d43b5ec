"""What became of the records of some files."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MAX_EXAMPLES = 10
_MOST_UNREAD = 30


@dataclass
class Report:
    """What became of every record. The lists hold the first few of their kind, as "file:line: cause"."""

    records: int = 0
    samples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    unusable: int = 0
    split: int = 0
    bad_records: int = 0
    bad_examples: list[str] = field(default_factory=list)
    unusable_examples: list[str] = field(default_factory=list)
    #: Records that gave at least one sample.
    conversations: int = 0
    #: Whole sentences about anything else that was left out or changed.
    remarks: list[str] = field(default_factory=list)
    #: Columns, and keys of messages, that are neither used nor known to be harmless.
    unread: list[str] = field(default_factory=list)

    def add_unread(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.unread and len(self.unread) < _MOST_UNREAD:
                self.unread.append(name)

    def all_remarks(self) -> list[str]:
        if not self.unread:
            return list(self.remarks)
        names = ", ".join(self.unread) + " and maybe more" * (len(self.unread) == _MOST_UNREAD)
        return [*self.remarks, f"Not read, and so no part of any prompt or answer: {names}."]

    def add_bad(self, description: str) -> None:
        self.bad_records += 1
        if len(self.bad_examples) < MAX_EXAMPLES:
            self.bad_examples.append(description)

    def add_unusable(self, description: str) -> None:
        self.unusable += 1
        if len(self.unusable_examples) < MAX_EXAMPLES:
            self.unusable_examples.append(description)

    def notes(self) -> list[str]:
        """Lines that tell a user what was left out or cut. Empty when nothing was."""
        lines = self.all_remarks()
        if self.truncated:
            lines.append(f"Truncated {self.truncated:,} sample(s) to the maximum length.")
        for count, what, examples in (
            (self.bad_records, "bad record(s)", self.bad_examples),
            (self.unusable, "unusable sample(s)", self.unusable_examples),
        ):
            if count:
                lines.append(f"Skipped {count:,} {what}:")
                lines += [f"  {example}" for example in examples]
                if count > len(examples):
                    lines.append(f"  and {count - len(examples):,} more")
        return lines
