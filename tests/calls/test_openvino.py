"""A second engine, OpenVINO, through `call` alone."""

import importlib.util
import textwrap

import pytest

from tests import children

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino"),
]

# An InferRequest's `cancel` is lost unless it is running, and spoils the request for later calls.
# With dynamic shapes it spoils the compiled model too, so this one's are fixed.
SETUP = """
import asyncio, sys

sys.modules["openvino_telemetry"] = None  # or importing openvino reports to an outside host

import numpy as np, openvino
import lifeguard
from tests.ort.models import minilm_feed
from tests.waiting import until

FEED, core = minilm_feed(16, 256), openvino.Core()
graph = core.read_model(sys.argv[1])
graph.reshape({name: list(array.shape) for name, array in FEED.items()})
compiled = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": 1})
model = lifeguard.Handle(compiled, None, name="minilm", lock=lifeguard.Limit(2))

class Embed:
    request = None

    def __call__(self, compiled):
        self.request = compiled.create_infer_request()
        self.request.start_async(FEED)
        self.request.wait()
        return self.request.get_output_tensor(0).data.copy()

    def cancel(self, compiled):
        if self.request is not None:
            self.request.cancel()

def embed(way, **options):
    return way(model, (work := Embed()), cancel=work.cancel, **options)
"""


@pytest.fixture(scope="module")
def run():
    from tests.ort.models import minilm

    return lambda body: children.run_clean(SETUP + textwrap.dedent(body), minilm(), timeout=200)


def test_timeouts_tasks_and_a_close(run):
    lines = run(
        """
        async def serve():
            calls = [embed(lifeguard.acall) for _ in range(3)]
            calls.insert(1, embed(lifeguard.acall, timeout=0.1))
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            print(type(outcomes.pop(1)).__name__)
            print(sum(np.array_equal(outcome, expected) for outcome in outcomes))

        expected = embed(lifeguard.call)
        try:
            with lifeguard.deadline(0.1):
                embed(lifeguard.call)
        except lifeguard.DeadlineError as error:
            print(error, "cancel" in str(error.__cause__).lower(), sep="|")
        asyncio.run(serve())

        running = embed(lifeguard.submit)
        until(running.running)
        model.close()
        print(type(running.exception()).__name__)
        """
    )
    stopped = "the run of 'minilm' passed its deadline|True"
    assert lines == [stopped, "DeadlineError", "3", "CallCancelledError"]


def test_control_without_cancel_it_runs_to_its_end(run):
    body = "print(lifeguard.call(model, Embed(), timeout=0.1).shape)"
    assert run(body) == ["(16, 256, 384)"]
