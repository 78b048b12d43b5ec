"""The target's own answers to conversations."""

import hashlib
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from dflash_train.data.chat.templating import ChatFormat, prompt_crc
from dflash_train.data.records.messages import Message
from dflash_train.data.records.parsing import Conversation
from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.batches import DEFAULT_BATCH_SIZE, BatchEngine
from dflash_train.inference.limits import stop_tokens
from dflash_train.inference.line import Request
from dflash_train.inference.pool import Pool, Task

DEFAULT_MAX_NEW_TOKENS = 2048
_TOKEN_KEYS = ("token_ids", "prompt_crc")


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])


class Prompter:
    """Decides which turns the target answers, and from which tokens. Needs no weights."""

    def __init__(self, chat: ChatFormat, context: int, max_new_tokens: int | None) -> None:
        self.chat, self.context = chat, context
        self.max_new_tokens = max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, context // 2)
        self._room = context - self.max_new_tokens
        if self._room < 1:
            raise UserError(f"--max-new-tokens must be less than the target's context of {context} tokens")

    def check(self, conversation: Conversation) -> None:
        """A dry run, so that BadRecord is raised now and not hours into a job."""
        self.chat.check_tools(conversation)
        rewrite = self.rewrite(conversation, Counter())
        if next(rewrite, None) is None:
            raise BadRecord("it has no question for the target to answer")
        with suppress(StopIteration):
            while True:
                rewrite.send({"role": "assistant", "content": "Yes."})

    def rewrite(
        self, conversation: Conversation, counts: Counter[str], *, strict: bool = True
    ) -> Generator[list[int], Message, list[Message]]:
        """Yields each prompt, is sent its answer, and returns the new messages.

        A question at the end gets an answer too. Tool calls stay, since the results that follow answer them,
        and so do answers of weight 0, which the next question may be about.

        A conversation ends early where it outgrows the context. Unless `strict`, it also does where the
        template refuses to go on from an answer that it was sent.
        """
        messages, tools = conversation
        if messages[-1]["role"] in ("user", "tool"):
            messages = [*messages, {"role": "assistant"}]
        history: list[Message] = []
        answered = 0
        for turn, message in enumerate(messages):
            calls_tool = "tool_calls" in message or any(
                m["role"] == "tool" for m in messages[turn + 1 : turn + 2]
            )
            is_context = "weight" in message and turn + 1 < len(messages)
            if message["role"] != "assistant":
                history.append(message)
            elif calls_tool or is_context or not any(earlier["role"] == "user" for earlier in history):
                counts["kept"] += 1
                history.append(message)
            else:
                try:
                    prompt = self.chat.prompt_ids(Conversation(history, tools))
                except BadRecord:
                    if strict or not answered:
                        raise
                    counts["refused"] += 1
                    return history[:answered]
                if len(prompt) <= self._room:
                    history.append((yield prompt))
                    answered = len(history)
                elif answered:
                    counts["shortened"] += 1
                    return history[:answered]
                else:
                    raise BadRecord(
                        f"its prompt has {len(prompt):,} tokens, and beside --max-new-tokens the target has "
                        f"room for {self._room:,}"
                    )
        return history


class Answerer:
    """Rewrites conversations turn by turn, so that later answers follow from the new earlier ones.

    Attributes:
        counts: Answers written ("answers"), cut at the token limit ("cut") and left as they were ("kept"),
            and conversations that outgrew the context ("shortened") or that the template ended ("refused").
    """

    def __init__(
        self, model: Any, tokenizer: Any, prompter: Prompter, temperature: float, pool: Pool | None = None
    ) -> None:
        """With a `pool`, its engines do the work, and `model` need only be the target's generation config."""
        self.counts: Counter[str] = Counter()
        self._model, self._pool = model, pool
        self._prompter, self._temperature = prompter, temperature
        self._stops = stop_tokens(model, tokenizer, prompter.chat)

    def __call__(self, conversations: Sequence[Conversation]) -> list[list[Message]]:
        """The new messages as text alone. Sampling follows torch's random generator."""
        seed = int(torch.randint(2**62, ())) if self._temperature else 0
        batches = self.stream(enumerate(conversations), batch_size=max(1, len(conversations)), seed=seed)
        return [
            [{key: item for key, item in message.items() if key not in _TOKEN_KEYS} for message in messages]
            for batch in batches
            for messages in batch
        ]

    def stream(
        self, conversations: Iterable[tuple[int, Conversation]], *, batch_size: int | None, seed: int
    ) -> Generator[list[list[Message]], None, None]:
        """As `Pool.run`. What is sampled for a conversation follows from `seed` and its number alone."""
        pool = self._pool or Pool([BatchEngine(self._model, batch_size or DEFAULT_BATCH_SIZE)])
        return pool.run(self._task(conversation, (seed, number)) for number, conversation in conversations)

    def _task(self, conversation: Conversation, origin: tuple[int, int]) -> Task[list[Message]]:
        rewrite = self._prompter.rewrite(conversation, self.counts, strict=False)
        try:
            prompt = next(rewrite)
            while True:
                seed = derived_seed(*origin, len(prompt))
                tokens = yield Request(
                    prompt, self._prompter.max_new_tokens, self._stops, self._temperature, seed
                )
                prompt = rewrite.send(self._answer(prompt, tokens))
        except StopIteration as finished:
            messages: list[Message] = finished.value
            return messages

    def _answer(self, prompt: list[int], tokens: list[int]) -> Message:
        cut = not tokens or tokens[-1] not in self._stops
        self.counts.update(answers=1, cut=cut)
        return {
            "role": "assistant",
            "content": self._prompter.chat.text(tokens if cut else tokens[:-1]),
            **({"finish_reason": "length"} if cut else {}),
            "token_ids": tokens,
            "prompt_crc": prompt_crc(prompt),
        }
