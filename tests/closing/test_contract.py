import json

import pytest

import lifeguard
from tests.children import run_clean
from tests.closing import kinds, table

CHILD = """
    import atexit, importlib, sys
    atexit.register(lambda: report())  # before lifeguard's hook, and so it runs after that
    from tests.closing import scene
    module, name, *ways = sys.argv[1:]
    report = scene.play(getattr(importlib.import_module(module), name), ways)
"""


def breaches(kind, ways=table.WAYS, env=None):
    """For each case in which the kind breaks the table, what was seen instead."""
    [line] = run_clean(CHILD, kind.__module__, kind.__name__, *ways, env=env, timeout=120)
    seen, found = json.loads(line), {}
    for case in table.cases():
        if case.way in ways:
            row, got = table.expected(case, kind), seen[str(case)]
            assert got.keys() == row.keys()
            if wrong := {what: got[what] for what in row if got[what] != row[what]}:
                found[str(case)] = wrong
    return found


@pytest.fixture(params=kinds.KINDS, ids=lambda kind: kind.__name__)
def kind(request):
    if request.param is kinds.Session:
        pytest.importorskip("onnxruntime")
    return request.param


def test_every_way_of_closing_keeps_the_contract(kind):
    assert breaches(kind) == {}


@pytest.mark.slow
def test_every_way_of_closing_keeps_the_contract_on_the_python_twin(kind):
    assert breaches(kind, env={"LIFEGUARD_PURE": "1"}) == {}


class PipelineWithoutASlot(kinds.Pipeline):
    """A plain handle closes its parts at once, under the calls that a graceful close lets run."""

    def __init__(self, owner, destroyed):
        self.subject = self.build(owner, destroyed)


class Careless(kinds.Handle):
    """Its aclose always cancels, and then frees the resource itself, there and then."""

    def __init__(self, owner, destroyed):
        class Subject(lifeguard.Handle):
            async def aclose(self, cancel):
                self.cancel()
                destroyed("resource")

        self.subject = Subject(kinds.Resource("resource", destroyed), None, warn=False)


def test_control_parts_that_close_under_their_calls_break_the_contract():
    found = breaches(PipelineWithoutASlot, ["close", "exit"])
    assert found.keys() == {
        f"{way}, graceful, {state}" for way in ("close", "exit") for state in ("leased", "queued")
    }
    assert found["exit, graceful, leased"] == {"the call in flight": "stopped"}


def test_control_a_careless_aclose_breaks_the_contract():
    assert breaches(Careless, ["aclose"])["aclose, graceful, queued"] == {
        "a new call meanwhile": "finished",
        "a new call afterwards": "finished",
        "the call in flight": "stopped",
        "the queued work": "never began",
        "destructors before the last call ended": ["resource"],
        "destructors on the event loop": ["resource"],
    }
