"""The target's own answers to a batch of conversations."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from dflash_train.data.readers import BadRecord
from dflash_train.data.records import Conversation, Message
from dflash_train.data.templating import ChatFormat
from dflash_train.errors import UserError

DEFAULT_MAX_NEW_TOKENS = 2048


def stop_tokens(model: Any, tokenizer: Any, chat: ChatFormat | None) -> set[int]:
    """Every id that ends an answer. Models name them in different places, and some not in all."""
    listed = model.generation_config.eos_token_id
    ids = listed if isinstance(listed, list) else [listed]
    ids = [*ids, getattr(tokenizer, "eos_token_id", None), chat.end_of_turn if chat else None]
    return {token for token in ids if token is not None}


def context_length(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30)


class Prompter:
    """Decides which turns the target answers, and from which tokens. Needs no weights."""

    def __init__(self, chat: ChatFormat, context: int, max_new_tokens: int | None) -> None:
        self.chat = chat
        self.max_new_tokens = max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, context // 2)
        self._room = context - self.max_new_tokens
        if self._room < 1:
            raise UserError(f"--max-new-tokens must be less than the target's context of {context} tokens")

    def check(self, conversation: Conversation) -> None:
        """A dry run, so that BadRecord is raised now and not hours into a job."""
        rewrite = self.rewrite(conversation, Counter())
        if next(rewrite, None) is None:
            raise BadRecord("it has no question for the target to answer")
        with suppress(StopIteration):
            while True:
                rewrite.send({"role": "assistant", "content": "Yes."})

    def rewrite(
        self, conversation: Conversation, counts: Counter[str]
    ) -> Generator[list[int], Message, list[Message]]:
        """Yields each prompt, is sent its answer, and returns the new messages.

        A question at the end gets an answer too. Tool calls stay, since the results that follow answer them.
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
            if message["role"] != "assistant":
                history.append(message)
            elif calls_tool or not any(earlier["role"] == "user" for earlier in history):
                counts["kept"] += 1
                history.append(message)
            elif len(prompt := self.chat.prompt_ids(Conversation(history, tools))) <= self._room:
                history.append((yield prompt))
                answered = len(history)
            elif answered:
                counts["shortened"] += 1
                return history[:answered]
            else:
                raise BadRecord(
                    f"its prompt has {len(prompt):,} tokens, and beside --max-new-tokens the target has room "
                    f"for {self._room:,}"
                )
        return history


class Answerer:
    """Rewrites conversations turn by turn, so that later answers follow from the new earlier ones.

    Attributes:
        counts: Answers written ("answers"), cut at the token limit ("cut") and left as they were ("kept"),
            and conversations that outgrew the context ("shortened").
    """

    def __init__(self, model: Any, tokenizer: Any, prompter: Prompter, temperature: float) -> None:
        self.counts: Counter[str] = Counter()
        self._model = model
        self._tokenizer = tokenizer
        self._prompter = prompter
        self._stops = stop_tokens(model, tokenizer, prompter.chat)
        # Replaced, not overridden: a repetition penalty or top-p from the model's folder would leak in.
        model.generation_config = GenerationConfig(
            max_new_tokens=prompter.max_new_tokens,
            eos_token_id=sorted(self._stops) or None,
            pad_token_id=min(self._stops, default=0),
            **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}),
        )

    def __call__(self, conversations: Sequence[Conversation]) -> list[list[Message]]:
        rewrites = [self._prompter.rewrite(conversation, self.counts) for conversation in conversations]
        prompts = {index: next(rewrite) for index, rewrite in enumerate(rewrites)}
        results = {}
        while prompts:
            for index, answer in zip(list(prompts), self._generate(list(prompts.values())), strict=True):
                try:
                    prompts[index] = rewrites[index].send(answer)
                except StopIteration as finished:
                    results[index] = finished.value
                    del prompts[index]
        return [results[index] for index in range(len(conversations))]

    def _generate(self, prompts: list[list[int]]) -> list[Message]:
        width = max(map(len, prompts))
        padding = self._model.generation_config.pad_token_id
        ids = torch.tensor([[padding] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        device = self._model.device
        output = self._model.generate(ids.to(device), attention_mask=mask.long().to(device))
        answers = []
        for tokens in output[:, width:].tolist():
            end = next((index for index, token in enumerate(tokens) if token in self._stops), None)
            text = self._tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
            cut = {"finish_reason": "length"} if end is None else {}
            answers.append({"role": "assistant", "content": text, **cut})
            self.counts.update(answers=1, cut=len(cut))
        return answers
