"""The target's own answers to conversations."""

import hashlib
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field

from dflash_train.data.chat.templating import ChatFormat, prompt_crc
from dflash_train.data.records.messages import Message
from dflash_train.data.records.parsing import Conversation
from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.line import Request
from dflash_train.inference.pool import Task

DEFAULT_MAX_NEW_TOKENS = 2048


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])


class _TooLong(BadRecord):
    pass


class Prompter:
    """Decides which turns the target answers, and from which tokens. Needs no weights."""

    def __init__(self, chat: ChatFormat, context: int, max_new_tokens: int | None) -> None:
        self.chat, self._asked_for = chat, max_new_tokens
        self.fit_to(context)

    def fit_to(self, context: int) -> None:
        """From now on, a prompt and its answer have at most `context` tokens."""
        self.context = context
        self.max_new_tokens = self._asked_for or min(DEFAULT_MAX_NEW_TOKENS, context // 2)
        self._room = context - self.max_new_tokens
        if self._room < 1:
            raise UserError(f"--max-new-tokens must be less than the target's context of {context} tokens")

    def check(self, conversation: Conversation) -> list[int] | None:
        """A dry run, so that BadRecord is raised now and not hours into a job. Gives the first prompt."""
        self.chat.checked(conversation, self.context)
        rewrite = self.rewrite(conversation, Counter())
        first = next(rewrite, None)
        with suppress(StopIteration):
            while first is not None:
                rewrite.send({"role": "assistant", "content": "Yes."})
        return first

    def rewrite(
        self, conversation: Conversation, counts: Counter[str], *, strict: bool = True
    ) -> Generator[list[int], Message, list[Message]]:
        """Yields each prompt, is sent its answer, and returns the new messages.

        A question at the end gets an answer too. Tool calls stay, since the results that follow answer them,
        and so do answers of weight 0, which the next question may be about.

        A conversation ends early where it outgrows the context. Unless `strict`, it also does where the
        template refuses to go on from an answer that it was sent, or where it is thrown a BadRecord.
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
                    if len(prompt) > self._room:
                        raise _TooLong(
                            f"its prompt has {len(prompt):,} tokens, and beside --max-new-tokens the target "
                            f"has room for {self._room:,}"
                        )
                    history.append((yield prompt))
                except BadRecord as error:
                    too_long = isinstance(error, _TooLong)
                    if not answered or (strict and not too_long):
                        raise
                    counts["shortened" if too_long else "refused"] += 1
                    return history[:answered]
                answered = len(history)
        return history


@dataclass
class Answerer:
    """Rewrites conversations turn by turn, so that later answers follow from the new earlier ones."""

    prompter: Prompter
    stops: set[int]
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    #: Answers written ("answers"), cut at the token limit ("cut") and left as they were ("kept"), and
    #: conversations that outgrew the context ("shortened") or that the template or server ended ("refused").
    counts: Counter[str] = field(default_factory=Counter)

    def task(self, number: int, conversation: Conversation) -> Task[list[Message] | BadRecord]:
        """Its result is the new messages, or why there are none. What is sampled follows from `number`."""
        rewrite = self.prompter.rewrite(conversation, self.counts, strict=False)
        try:
            prompt = next(rewrite)
            while True:
                seed, limit = derived_seed(self.seed, number, len(prompt)), self.prompter.max_new_tokens
                try:
                    tokens = yield Request(prompt, limit, self.stops, self.temperature, seed, self.top_p)
                except BadRecord as refusal:
                    prompt = rewrite.throw(refusal)
                else:
                    prompt = rewrite.send(self._answer(prompt, tokens))
        except BadRecord as refusal:
            return refusal
        except StopIteration as finished:
            messages: list[Message] = finished.value
            return messages

    def _answer(self, prompt: list[int], tokens: list[int]) -> Message:
        cut = not tokens or tokens[-1] not in self.stops
        self.counts.update(answers=1, cut=cut)
        return {
            "role": "assistant",
            "content": self.prompter.chat.text(tokens if cut else tokens[:-1]),
            **({"finish_reason": "length"} if cut else {}),
            "token_ids": tokens,
            "prompt_crc": prompt_crc(prompt),
        }
