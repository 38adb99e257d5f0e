"""install() on a real package, unchanged: rapidocr, which ships its three models."""

import importlib.util

import pytest

from tests import children
from tests.ort.runs import UNWINDS_DAEMONS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("rapidocr"), reason="needs rapidocr"),
]

# rapidocr is imported first, and takes its own reference to the stock class.
SETUP = """
import sys, threading, time

def stay_offline(event, _):
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise OSError("this test is offline")

sys.addaudithook(stay_offline)

import cv2, numpy as np
from rapidocr import RapidOCR
import lifeguard.ort
from tests.ort.runs import linger_at_exit, until_running

image = np.full((200, 760, 3), 255, np.uint8)
for text, baseline in ("Close it safely", 80), ("Invoice 2048", 160):
    cv2.putText(image, text, (20, baseline), cv2.FONT_HERSHEY_SIMPLEX, 2, (0, 0, 0), 3)

def reader():
    return RapidOCR(params={"Global.log_level": "error", "Det.limit_side_len": 320})
"""


def test_the_text_is_the_same_and_every_session_is_audited():
    body = """
from lifeguard.audit import LeakError, no_leaks, snapshot

def read(ocr):
    result = ocr(image)
    return result.txts, result.scores, result.boxes.tolist()

stock = read(reader())
lifeguard.ort.install()
try:
    with no_leaks():
        ocr = reader()
        assert read(ocr) == stock
except LeakError as error:
    print(*sorted(handle.name for handle in snapshot().handles if handle.name in str(error)))
print(*stock[0], sep="|")
"""
    names, text = children.run_clean(SETUP + body, timeout=120)
    assert [name.endswith(".onnx") for name in names.split()] == [True] * 3
    assert text == "Close it safely|Invoice 2048"


EXIT = """
def recognize():
    while True:
        ocr(image)
        warm.set()

ocr, warm = reader(), threading.Event()
thread = threading.Thread(target=recognize, daemon=True)
thread.start()
linger_at_exit(thread)
warm.wait()
until_running()
time.sleep(0.1)  # past the copying of the image, which also lets go of the GIL
until_running()
"""


def test_the_exit_is_clean_with_a_daemon_thread_in_mid_recognition():
    for _ in range(3):
        assert children.run_clean(SETUP + "lifeguard.ort.install()" + EXIT, timeout=120) == []


@pytest.mark.skipif(not UNWINDS_DAEMONS, reason="this Python may park a daemon thread at exit")
def test_control_it_crashes_without_install():
    assert children.run(SETUP + EXIT, timeout=120).returncode < 0


def test_a_slot_of_adopted_readers_swaps_under_load_and_gives_its_memory_back():
    body = """
from tests.ort.runs import native_runs, resident_bytes
from tests.waiting import in_thread, until

def load():
    def warm_reader():
        ocr = reader()
        ocr(image)
        return ocr

    versions.append(lifeguard.adopt(warm_reader, name="ocr"))
    return versions[-1]

def serve():
    while not stop.is_set():
        texts.append(lifeguard.call(slot, lambda ocr: ocr(image).txts, timeout=120))

lifeguard.ort.install()
versions, texts, stop = [], [], threading.Event()
load().close()  # so that what the first use imports and caches is not counted
before = resident_bytes()
slot = lifeguard.Slot(load())
loaded = resident_bytes() - before
callers = [in_thread(serve) for _ in range(2)]
for _ in range(3):
    new = load()
    until(lambda: versions[-2].leases and native_runs())
    slot.swap(new)
stop.set()
for caller in callers:
    caller.result()
until(lambda: all(version.destroyed for version in versions[:-1]))
slot.close()
# What the runs left in the callers' arenas goes back about a second after the last of them.
until(lambda: resident_bytes() - before < 10 << 20)
print(*{"|".join(text) for text in texts}, len(texts) >= 3, loaded >> 20, sep="\\n")
"""
    text, enough, loaded = children.run_clean(SETUP + body, timeout=280, env=children.UNPOISONED)
    assert (text, enough) == ("Close it safely|Invoice 2048", "True")
    assert int(loaded) > 20, "even one version that stayed would show"


def test_a_timeout_stops_a_recognition_though_rapidocr_wraps_the_error():
    body = """
import onnxruntime

onnxruntime.set_default_logger_severity(4)
lifeguard.ort.install()

def read_for_ever(ocr):
    while True:
        ocr(image)

with lifeguard.adopt(reader, name="ocr") as handle:
    print(*lifeguard.call(handle, lambda ocr: ocr(image).txts), sep="|")
    try:
        lifeguard.call(handle, read_for_ever, timeout=0.2)
    except lifeguard.DeadlineError as error:
        print(error, type(error.__cause__).__name__, sep="|")
    print(*lifeguard.call(handle, lambda ocr: ocr(image).txts), sep="|")
"""
    text = "Close it safely|Invoice 2048"
    stopped = "the run of 'ocr' passed its deadline|ONNXRuntimeError"
    assert children.run_clean(SETUP + body, timeout=120) == [text, stopped, text]
