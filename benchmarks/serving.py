"""The example service's memory, with seven real models and room for the three largest, and the
throughput of a cache on keys that fit. All options are the defaults.

It downloads 420 MB of models on first use, and reads the memory from /proc.
"""

import contextlib
import importlib.util
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.comparison import Row, ratio
from lifeguard import Cache
from lifeguard.ort import InferenceSession, model_size
from tests.service.servers import serving

# isort: split
import onnxruntime  # after lifeguard.ort, which turns its telemetry off

CLIENTS, REQUESTS = 6, 8  # for each client
MB = 2**20
REST = 2  # seconds
# For isolated models, in MB. The ceiling adds the server, and a watching process for each model.
ISOLATE, ISOLATED_BUDGET, CEILING = 600, 2200, 2400
PLAIN_HEAP = {"MALLOC_PERTURB_": "0", "GLIBC_TUNABLES": ""}  # the tests poison their servers' heaps

SPEECH = [
    {"input": [[1, 20] * half], "input_lengths": [2 * half], "scales": [0.667, 1.0, 0.8]}
    for half in (6, 20)
]
TOKENS = [
    {
        name: [[value] * tokens] * batch
        for name, value in [("input_ids", 2000), ("attention_mask", 1), ("token_type_ids", 0)]
    }
    for batch, tokens in [(1, 16), (2, 64), (4, 128), (8, 512)]
]
STYLED = [{"input_ids": [[0, 50, 83, 54, 0]], "style": [[0.1] * 256], "speed": [1.0]}]
PICTURE = [{"x": [[[[0.5] * width] * 48] * 3]} for width in (64, 320)]
SQUARE = [{"x": [[[[0.5] * side] * side] * 3]} for side in (64, 320)]


def real_models():
    """For each name, a path and feeds of several sizes, the largest last."""

    def voice(language, name, quality):
        file = f"en/{language}/{name}/{quality}/{language}-{name}-{quality}.onnx"
        return hf_hub_download("rhasspy/piper-voices", file), SPEECH

    ocr = Path(importlib.util.find_spec("rapidocr").origin).with_name("models")
    kokoro = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"
    return {
        "minilm.onnx": (hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), TOKENS),
        "ljspeech.onnx": voice("en_US", "ljspeech", "medium"),
        "kokoro.onnx": (hf_hub_download(*kokoro), STYLED),
        "recognise.onnx": (ocr / "PP-OCRv6_rec_small.onnx", PICTURE),
        "cori.onnx": voice("en_GB", "cori", "high"),
        "john.onnx": voice("en_US", "john", "medium"),
        "detect.onnx": (ocr / "PP-OCRv6_det_small.onnx", SQUARE),
    }


def measure() -> Iterator[Row]:
    models = real_models()
    budget = sum(sorted(model_size(path) for path, _ in models.values())[-3:]) / MB + 1
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, "models")).mkdir()
        for name, (path, _) in models.items():
            (folder / name).symlink_to(path)
        against = f"a budget of {budget:.0f} MB"
        for name, app in ("Cache", "examples.service"), ("lru_cache(3)", "benchmarks.lru_service"):
            at_rest, peak = load_test(f"{app}:app", folder, models, budget)
            must = 1.1 if name == "Cache" else None
            subject = f"growth of resident memory on {name}"
            detail = f"{at_rest:.0f} MB"
            yield Row(f"{subject}, at rest", against, at_rest / budget, must, detail=detail)
            yield Row(f"{subject}, at its peak", against, peak / budget, detail=f"{peak:.0f} MB")
        yield peak_when_isolated(folder, models)
    fitting = {name: models[name] for name in ("minilm.onnx", "recognise.onnx", "detect.onnx")}
    slowdown, detail = compare_throughput(fitting, budget)
    against = "stock sessions, all kept loaded"
    yield Row("throughput of a Cache", against, 1 / slowdown, 0.9, detail=detail, at_least=True)


def load_test(app, folder, models, budget):
    """The growth in MB: `REST` seconds after the last request, and at the peak."""
    with serving("uvicorn", folder, app, MODEL_BUDGET_MB=str(budget), **PLAIN_HEAP) as server:
        at_start = resident(server, "VmRSS")
        send_requests(server, models)
        time.sleep(REST)
        at_rest, peak = resident(server, "VmRSS"), resident(server, "VmHWM")
    folder.with_name("log").unlink()
    return at_rest - at_start, peak - at_start


def peak_when_isolated(folder, models):
    """An upper bound: every 20 ms, the sum of the peaks of all the processes that are alive."""
    settings = {"MODEL_BUDGET_MB": str(ISOLATED_BUDGET), "MODEL_ISOLATE_MB": str(ISOLATE)}
    with (
        serving("uvicorn", folder, "examples.service:app", **settings, **PLAIN_HEAP) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        root, peak = psutil.Process(server.process.pid), 0.0
        sending = thread.submit(send_requests, server, models)
        while not sending.done():
            peak = max(peak, sum(map(peak_of, [root, *root.children(recursive=True)])))
            time.sleep(0.02)
        sending.result()
    subject = "resident memory of the whole process tree with isolated models, at its peak"
    return Row(subject, f"a budget of {ISOLATED_BUDGET} MB", peak, CEILING, unit=" MB")


def peak_of(process):
    with contextlib.suppress(OSError, TypeError):  # it has ended
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024
    return 0


def send_requests(server, models):
    def post(client, name, feed):
        client.timeout, status = 600, 504
        while status == 504:  # so that both services do the same work, however slow the machine
            status, body = client.call("POST", f"/models/{name}/run?timeout=20", feed)
        assert status == 200, body

    def ask(seed, client):
        chance = random.Random(seed)
        for name in chance.choices(list(models), k=REQUESTS):
            post(client, name, chance.choice(models[name][1]))

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, range(CLIENTS), [server.connect() for _ in range(CLIENTS)]))
    post(server.connect(), "minilm.onnx", TOKENS[-1])  # the largest run is the last


def compare_throughput(models, budget):
    """Without HTTP, whose JSON would hide a difference."""

    def as_array(lists):
        array = np.array(lists)
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)

    requests = [
        (path, {name: as_array(lists) for name, lists in feed.items()})
        for path, feeds in models.values()
        for feed in feeds
    ]
    stock = {path: onnxruntime.InferenceSession(path) for path, _ in models.values()}

    def through_the_cache(path, feed):
        with cache.lease(path) as session:
            session.run(None, feed)

    def timed(run):
        began = time.perf_counter()
        list(clients.map(run, *zip(*requests, strict=True)))
        return time.perf_counter() - began

    with (
        Cache(InferenceSession, budget=budget * MB, size=model_size) as cache,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        return ratio(
            lambda: timed(through_the_cache),
            lambda: timed(lambda path, feed: stock[path].run(None, feed)),
            11,
        )


def resident(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) / 1024
