"""The example service's peak memory, with seven real models and room for the three largest.

It downloads 420 MB of models on first use, and reads the peak from /proc.
"""

import importlib.util
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.comparison import Row
from lifeguard.ort import model_size
from tests.service.servers import serving

CLIENTS, REQUESTS = 6, 8  # for each client
MB = 2**20
PLAIN_HEAP = {"MALLOC_PERTURB_": "0", "GLIBC_TUNABLES": ""}  # the tests poison their servers' heaps

SPEECH = {"input": [list(range(1, 13))], "input_lengths": [12], "scales": [0.667, 1.0, 0.8]}
TOKENS = {"input_ids": [[2000] * 16], "attention_mask": [[1] * 16], "token_type_ids": [[0] * 16]}
STYLED = {"input_ids": [[0, 50, 83, 54, 0]], "style": [[0.1] * 256], "speed": [1.0]}
PICTURE = {"x": [[[[0.5] * 64] * 48] * 3]}
SQUARE = {"x": [[[[0.5] * 64] * 64] * 3]}


def real_models():
    """For each name, a path and a feed."""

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
        for name, app in ("Cache", "examples.service"), ("lru_cache(3)", "benchmarks.lru_service"):
            growth, detail = load_test(f"{app}:app", folder, models, budget)
            measured = f"growth of peak resident memory, seven models on {name}"
            yield Row(measured, f"a budget of {budget:.0f} MB", growth / budget, detail=detail)


def load_test(app, folder, models, budget):
    def ask(seed, client):
        client.timeout = 600
        for name in random.Random(seed).choices(list(models), k=REQUESTS):
            status = 504
            while status == 504:  # so that both services do the same work, however slow the machine
                status, body = client.call(
                    "POST", f"/models/{name}/run?timeout=20", models[name][1]
                )
            assert status == 200, body

    with serving("uvicorn", folder, app, MODEL_BUDGET_MB=str(budget), **PLAIN_HEAP) as server:
        at_start, began = resident(server, "VmRSS"), time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, range(CLIENTS), [server.connect() for _ in range(CLIENTS)]))
        peak, took = resident(server, "VmHWM"), time.monotonic() - began
        at_end = resident(server, "VmRSS")
    folder.with_name("log").unlink()
    detail = f"{at_start:.0f} MB at start, {peak:.0f} at peak, {at_end:.0f} at end; {took:.0f} s"
    return peak - at_start, detail


def resident(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) / 1024
