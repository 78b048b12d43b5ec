"""An engine for any target: transformers' `generate`, on one padded batch after another."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from dflash_train.errors import UserError
from dflash_train.inference.line import Line, Request
from dflash_train.inference.sampling import NOT_FINITE, sample

DEFAULT_BATCH_SIZE = 32


class BatchEngine:
    def __init__(self, model: Any, capacity: int = DEFAULT_BATCH_SIZE) -> None:
        self.capacity = capacity
        self._model = model
        # Replaced, not overridden: a repetition penalty or top-p from the model's folder would leak in.
        model.generation_config = GenerationConfig(
            eos_token_id=model.generation_config.eos_token_id, pad_token_id=0
        )

    def serve(self, line: Line) -> None:
        with torch.cuda.device_of(next(self._model.parameters())):
            while not line.closed.is_set():
                if requests := line.take(self.capacity):
                    self._generate(requests, line)

    def _generate(self, requests: list[Request], line: Line) -> None:
        written: list[list[int]] = [[] for _ in requests]
        draws = [request.draws() for request in requests]
        unfinished = set(range(len(requests)))

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """Leaves `generate` one token to pick in each row."""
            largest, chosen = logits.max(-1)
            if not largest[list(unfinished)].isfinite().all():
                raise UserError(NOT_FINITE)
            if rows := [row for row in unfinished if requests[row].temperature]:
                temperatures = torch.tensor([requests[row].temperature for row in rows])
                uniform = torch.tensor([draws[row][len(written[row])] for row in rows])
                chosen[rows] = sample(
                    logits[rows], temperatures, uniform, [requests[row].top_p for row in rows]
                )
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        def note(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            """Which rows are finished."""
            latest = ids[:, -1].tolist()
            for row in unfinished:
                written[row].append(latest[row])
            ended = [
                row
                for row in unfinished
                if latest[row] in requests[row].stops or len(written[row]) == requests[row].limit
            ]
            line.report(len(unfinished), [(requests[row], written[row]) for row in ended])
            unfinished.difference_update(ended)
            done = [line.closed.is_set() or row not in unfinished for row in range(len(requests))]
            return torch.tensor(done, device=ids.device)

        width = max(len(request.prompt) for request in requests)
        padding = [width - len(request.prompt) for request in requests]
        ids = torch.tensor(
            [[0] * count + request.prompt for count, request in zip(padding, requests, strict=True)]
        )
        mask = torch.arange(width) >= torch.tensor(padding)[:, None]
        self._model.generate(
            ids.to(self._model.device),
            attention_mask=mask.long().to(self._model.device),
            max_new_tokens=max(request.limit for request in requests),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([note]),
        )
