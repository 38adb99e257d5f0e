"""Audits of real ONNX Runtime sessions, whose runs involve lifeguard's own threads."""

import asyncio

import onnxruntime
import pytest

from lifeguard import Slot
from lifeguard.audit import LeakError, no_leaks
from lifeguard.audit._watch import kept
from lifeguard.ort import InferenceSession
from tests.audit.leaks import summary
from tests.ort import models
from tests.waiting import LIMIT


def two_threads():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return InferenceSession(models.tiny(), options, name="model")


def test_a_session_that_is_dropped_after_its_runs_leaves_nothing(patient):
    async def serve():
        slot = Slot(two_threads())
        with slot.lease() as model:
            slot.swap(two_threads())
            await model.arun(None, models.FEED)

    for _ in range(10):
        with no_leaks(threads=True):
            two_threads().submit(None, models.FEED, timeout=LIMIT).result(LIMIT)
            asyncio.run(serve())


def test_a_session_that_is_kept_leaks_its_pool_too(keep, impatient):
    for _ in range(kept._GROWTHS + 1):  # a library's first threads pass as its own pool
        with pytest.raises(LeakError) as caught, no_leaks(threads=True):
            keep(two_threads())
        session, *threads = summary(caught.value.leaks)
        assert session == "open model"
        if threads:
            break
    assert threads
    assert all(thread.startswith("thread native:") for thread in threads)
