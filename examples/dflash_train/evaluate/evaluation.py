"""Judging a drafter by decoding with it."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_train.data.chat.templating import ChatFormat, is_trained
from dflash_train.data.files.entries import plain_name
from dflash_train.data.records.messages import fields_of
from dflash_train.data.records.parsing import Conversation, Text, convert_records
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.data.tokenizing import text_tokens
from dflash_train.drafter.model import Drafter
from dflash_train.errors import BadRecord, UserError
from dflash_train.evaluate.choosing import Sampler
from dflash_train.evaluate.groups import Group, acceptance_length, grouped, length_range, tokens_per_second
from dflash_train.evaluate.speculative import decode_plainly, decode_speculatively
from dflash_train.evaluate.static import NotStatic, StaticSessions
from dflash_train.inference.differences import Difference, first_difference, is_greedy, require_finite

CacheKind = Literal["auto", "static", "growing"]

# All but cuDNN's, which plans anew for each length that it meets. That can take longer than the decoding.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_TRIAL_TOKENS = 16


class Prompt(NamedTuple):
    ids: list[int]
    answer: list[int]  # The data's own, if it has one.
    category: str | None = None

    @classmethod
    def of_sample(cls, ids: list[int], mask: list[bool]) -> "Prompt":
        """Splits a sample at its first answer."""
        start = mask.index(True, 1) if any(mask[1:]) else len(ids)
        return cls(ids[:start], ids[start : [*mask, False].index(False, start)])

    def default_limit(self, most: int, stops: Collection[int]) -> int:
        """An answer that breaks off without a stop token is decoded as far as it goes, or for one round."""
        broken_off = self.answer and not any(token in stops for token in self.answer)
        return min(most, max(2, len(self.answer))) if broken_off else most


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The fields of `dflash-train eval --json`."""

    #: Tokens a round, from 1 to the block size: the mean over prompts of each prompt's mean.
    acceptance_length: float
    #: Entry k - 1 is the share of all rounds in which the first k drafted tokens were accepted.
    acceptance_by_position: list[float]
    speedup: float
    #: None above temperature 0, where two answers differ by chance.
    matches_greedy: bool | None
    mismatched_prompts: int
    block_size: int
    prompts: int
    rounds: int
    tokens: int
    tokens_per_second: float
    plain_tokens_per_second: float
    #: Whether the times include second target passes, for want of a cache that can drop rejected tokens.
    replayed: bool
    #: For both ways of decoding: "static" or "growing", and whether passes were replayed from CUDA graphs.
    cache: str = "growing"
    cuda_graphs: bool = False
    #: One for each mismatched prompt, and how many of them are no near-tie.
    differences: list[Difference] = field(default_factory=list)
    faults: int = 0
    temperature: float = 0.0
    #: Empty if no prompt has a category.
    by_category: list[Group] = field(default_factory=list)
    by_prompt_length: list[Group] = field(default_factory=list)


def read_prompts(
    files: list[Path],
    make_chat: Callable[[], ChatFormat],
    report: Report,
    *,
    vocab_size: int,
    context: int,
    skip_bad_records: bool,
    rules: Rules = DEFAULT_RULES,
    tokenizer: Any = None,
    category_column: str | None = None,
) -> Iterator[Prompt]:
    """One prompt a record: all that comes before its first answer, or the whole of it if it has none.

    Without a `category_column`, its category is the record's ``category``, or else which of the files has it.
    """
    chat = functools.cache(make_chat)

    def convert(value: Any) -> Prompt:
        record = rules.record(value, vocab_size, report)
        if isinstance(record, Conversation):
            prompt = _first_prompt(record, chat(), context)
        elif isinstance(record, Text):
            prompt = Prompt(text_tokens(tokenizer, record).ids.tolist(), [])
        else:
            prompt = Prompt.of_sample(record.ids.tolist(), record.mask.tolist())
        if not 0 < len(prompt.ids) < context:
            raise BadRecord(
                f"its prompt has {len(prompt.ids):,} tokens; the target takes 1 to {context - 1:,}"
            )
        category = fields_of(value, "a record").get(plain_name(category_column or "category"))
        return prompt if category in (None, "") else prompt._replace(category=str(category))

    by_file = len(files) > 1 and not category_column
    common = os.path.commonpath([path.absolute().parent for path in files]) if by_file else None
    for path in files:
        name = os.path.relpath(path, common) if by_file else None
        for _, prompt in convert_records(
            [path], convert, report, skip_bad_records=skip_bad_records, read=rules.read
        ):
            yield prompt._replace(category=prompt.category or name)


def _first_prompt(conversation: Conversation, chat: ChatFormat, context: int) -> Prompt:
    messages = list(takewhile(lambda message: "unanswered" not in message, conversation.messages))
    answer = next((turn for turn, message in enumerate(messages) if is_trained(message)), None)
    chat.checked(conversation._replace(messages=messages[:answer]), context)
    if answer is None:
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        return Prompt(chat.prompt_ids(conversation._replace(messages=asked)), [])
    # Only the prompt and the answer's length matter here, so a call that the template drops does no harm.
    turns = conversation._replace(messages=messages[: answer + 1])
    samples = chat.encode(chat.render(turns, context))
    return Prompt.of_sample(samples[0].ids.tolist(), samples[0].mask.tolist())


def _static_sessions(
    target: Any, drafter: Drafter, prompts: Sequence[tuple[list[int], int]], sampler: Sampler | None
) -> StaticSessions:
    """Both ways of decoding would share a fault of the static cache, so it is tried against no cache."""
    static = StaticSessions(target, drafter, max(len(ids) + limit for ids, limit in prompts), sampler)
    ids, limit = prompts[0]
    if not is_greedy(target, ids, decode_plainly(target, ids, min(limit, _TRIAL_TOKENS), (), static).tokens):
        raise NotStatic("it gives other tokens with a static cache than with none")
    return static


def evaluate(
    target: Any,
    drafter: Drafter,
    prompts: Sequence[tuple[list[int], int]],
    stops: Collection[int],
    on_prompt: Callable[[int], object] = lambda done: None,
    *,
    cache: CacheKind = "auto",
    tell: Callable[[str], None] = lambda text: None,
    temperature: float = 0.0,
    seed: int = 0,
    categories: Sequence[str | None] = (),
) -> Evaluation:
    """Decodes each (prompt, most new tokens) with the drafter and without, in turn, and compares.

    The `cache` "auto" is static on a GPU if the target allows. On a CPU a growing one is faster.
    `categories` has one entry a prompt.
    """
    block_size, on_gpu = drafter.config.block_size, target.device.type == "cuda"
    static, drafted, plain, differences = None, [], [], []
    sampler = Sampler(temperature, seed, target.device) if temperature else None
    with sdpa_kernel(_ATTENTION_BACKENDS):
        require_finite(target, prompts[0][0])
        if cache == "static" or (cache == "auto" and on_gpu):
            try:
                static = _static_sessions(target, drafter, prompts, sampler)
            except NotStatic as error:
                if cache == "static":
                    raise UserError(f"the target needs --cache growing: {error}") from error
                tell(f"Decoding without CUDA graphs, as the target needs a growing cache: {error}.")
        # Untimed, so that neither side pays for loading kernels and growing the allocator.
        ids, limit = prompts[0]
        decode_speculatively(target, drafter, ids, min(limit, block_size + 1), stops, static, sampler)
        decode_plainly(target, ids, min(limit, 3), stops, static, sampler)

        for index, (ids, limit) in enumerate(prompts):
            drafted.append(decode_speculatively(target, drafter, ids, limit, stops, static, sampler))
            plain.append(decode_plainly(target, ids, limit, stops, static, sampler))
            require_finite(target, [*ids, *plain[-1].tokens[:-1]])
            if not sampler and (
                difference := first_difference(target, index, ids, plain[-1].tokens, drafted[-1].tokens)
            ):
                differences.append(difference)
            on_prompt(index + 1)

    rounds = [count for result in drafted for count in result.rounds]
    if not rounds or not any(result.rounds for result in plain):
        raise UserError("every answer ended with its first token, so nothing was drafted")
    speed, plain_speed = tokens_per_second(drafted), tokens_per_second(plain)
    named = [(index, name or "(none)") for index, name in enumerate(categories)] if any(categories) else []
    lengths = sorted((len(ids), index) for index, (ids, _) in enumerate(prompts))
    mismatched = (
        0
        if sampler
        else sum(ours.tokens != theirs.tokens for ours, theirs in zip(drafted, plain, strict=True))
    )
    return Evaluation(
        acceptance_length=acceptance_length(drafted),
        acceptance_by_position=[fmean(count > slot for count in rounds) for slot in range(1, block_size)],
        speedup=speed / plain_speed,
        matches_greedy=None if sampler else not mismatched,
        mismatched_prompts=mismatched,
        block_size=block_size,
        prompts=len(prompts),
        rounds=len(rounds),
        tokens=sum(len(result.tokens) for result in drafted),
        tokens_per_second=speed,
        plain_tokens_per_second=plain_speed,
        replayed=drafted[0].replayed,
        cache="static" if static else "growing",
        cuda_graphs=static is not None and on_gpu,
        differences=differences,
        faults=sum(not difference.near_tie for difference in differences),
        temperature=temperature,
        by_category=grouped(named, drafted, plain),
        by_prompt_length=grouped([(index, length_range(size)) for size, index in lengths], drafted, plain),
    )
