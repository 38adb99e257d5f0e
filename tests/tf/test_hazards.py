"""Each hazard twice, on a poisoned heap: through the raw C API, and through Session."""

import pytest

from tests import children

pytest.importorskip("google.protobuf")

pytestmark = pytest.mark.slow

CYCLES = 200

PRELUDE = """
    import ctypes, gc, sys, threading, warnings, weakref
    import lifeguard
    from lifeguard.tf import Session, _api, _graph

    api = _api.load()
    data = open(sys.argv[1], "rb").read()
    cycles = int(sys.argv[2])

    def import_graph(graph, data, status):
        options = api.TF_NewImportGraphDefOptions()
        api.TF_GraphImportGraphDef(graph, ctypes.byref(_api.lend(data)), options, status)
        api.TF_DeleteImportGraphDefOptions(options)

    def raw_session(status):
        graph = api.TF_NewGraph()
        import_graph(graph, data, status)
        session = api.TF_NewSession(graph, api.TF_NewSessionOptions(), status)
        assert api.TF_GetCode(status) == 0
        return graph, session
"""

# The program disposes of its shared status. Later, while other statuses hold errors that nobody
# has read yet, the collector finalizes a session.
FINALIZE_AFTER_DISPOSAL = """
    class Holder:
        pass

    spare = api.TF_NewGraph()
    lost = 0
    for _ in range(cycles):
        shared = api.TF_NewStatus()
        holder = Holder()
        holder.cycle = holder
        make_session(holder, shared)
        api.TF_DeleteStatus(shared)
        others = [api.TF_NewStatus() for _ in range(8)]
        for status in others:
            import_graph(spare, b"no graph", status)
        del holder
        gc.collect()
        lost += sum(api.TF_GetCode(status) == 0 for status in others)
        for status in others:
            api.TF_DeleteStatus(status)
    print("errors lost:", lost)
"""


def test_control_a_finalizer_with_a_shared_status_crashes_or_corrupts(graph_path):
    code = """
    def make_session(holder, shared):
        weakref.finalize(holder, api.TF_DeleteSession, raw_session(shared)[1], shared)
    print("begun", flush=True)
    """
    result = children.run(PRELUDE + code + FINALIZE_AFTER_DISPOSAL, graph_path, CYCLES)
    begun, *report = result.stdout.splitlines()
    assert begun == "begun"
    assert result.returncode < 0 or int(report[0].split()[-1]) > 0, result.stderr


def test_a_collected_session_uses_no_status_but_its_own(graph_path):
    code = """
    warnings.simplefilter("ignore", ResourceWarning)
    deleted, delete = [], api.TF_DeleteSession
    api.TF_DeleteSession = lambda *arguments: deleted.append(delete(*arguments))
    def make_session(holder, shared):
        holder.session = Session.from_graph_def(data)
    """
    report = """
    print("deleted:", len(deleted))
    """
    lines = children.run_clean(
        PRELUDE + code + FINALIZE_AFTER_DISPOSAL + report, graph_path, CYCLES, timeout=200
    )
    assert lines == ["errors lost: 0", f"deleted: {CYCLES}"]


def test_control_deleting_a_session_behind_a_closed_flag_crashes(graph_path):
    code = """
    def serve(session, fetch, feed, began, closed):
        while not closed.is_set():
            began.set()
            try:
                _graph.run(api, session, [fetch], [(feed, feed.accept(10))])
            except _api.TensorFlowError:
                pass

    for _ in range(cycles):
        status = api.TF_NewStatus()
        graph, session = raw_session(status)
        ends = [_graph.find(api, graph, name, name) for name in ("quiet_count", "steps")]
        began, closed = threading.Event(), threading.Event()
        threads = [
            threading.Thread(target=serve, args=(session, *ends, began, closed)) for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        began.wait()
        closed.set()
        api.TF_CloseSession(session, status)
        api.TF_DeleteSession(session, status)
        for thread in threads:
            thread.join()
    """
    assert children.run(PRELUDE + code, graph_path, CYCLES).returncode < 0


def test_close_racing_runs_is_clean(graph_path):
    code = """
    stopped = []
    def serve(session, began):
        try:
            while True:
                began.set()
                assert session.run(["quiet_count"], {"steps": 10}) == [10]
        except (lifeguard.ClosedError, lifeguard.CallCancelledError):
            stopped.append(True)

    for _ in range(cycles):
        session = Session.from_graph_def(data)
        began = threading.Event()
        threads = [threading.Thread(target=serve, args=(session, began)) for _ in range(3)]
        for thread in threads:
            thread.start()
        began.wait()
        session.close()
        assert session.handle.destroyed
        for thread in threads:
            thread.join()
    print(len(stopped))
    """
    assert children.run_clean(PRELUDE + code, graph_path, CYCLES, timeout=200) == [str(3 * CYCLES)]
