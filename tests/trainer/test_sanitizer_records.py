"""Why torch's stream sanitizer reported a race between two of the trainer's threads that has no cause."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.trainer.sanitize_every_thread import number_launches_by_thread

TARGET, OTHER_TARGET, DRAFTER, READY, BUFFER = range(1, 6)


@pytest.mark.parametrize(
    ("renumbered", "waits", "reports"), [(False, True, 1), (True, True, 0), (True, False, 1)]
)
def test_a_launch_by_another_thread_makes_no_race_of_an_ordered_read(renumbered, waits, reports, monkeypatch):
    # Importing it would trace this process's GPU calls for good, and its callbacks swallow pending errors.
    with mock.patch.object(torch._C, "_activate_gpu_trace"):
        from torch.cuda._sanitizer import EventHandler

    handler, extract = EventHandler(), traceback.StackSummary.extract
    if renumbered:
        number_launches_by_thread(handler)
    for stream in (TARGET, OTHER_TARGET, DRAFTER):
        handler._handle_stream_creation(stream)
    handler._handle_event_creation(READY)
    handler._handle_memory_allocation(BUFFER)

    def launch(stream, reads=(), writes=()):
        return handler._handle_kernel_launch(stream, {*reads}, {*writes}, set(), "op", {BUFFER: ["self"]})

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(launch, OTHER_TARGET).result(60)
        return extract(*arguments, **options)

    monkeypatch.setattr(traceback.StackSummary, "extract", interrupted)
    assert launch(TARGET, writes=[BUFFER]) == []
    handler._handle_event_record(READY, TARGET)
    if waits:
        handler._handle_event_wait(READY, DRAFTER)
    assert len(launch(DRAFTER, reads=[BUFFER])) == reports
