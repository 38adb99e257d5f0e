"""Imports, exit and fork."""

import pytest

from tests import children

pytest.importorskip("google.protobuf")

PRELUDE = """
    import os, sys, threading
    import numpy as np
    import lifeguard
    from lifeguard.tf import Session
    def load():
        with open(sys.argv[1], "rb") as file:
            return Session.from_graph_def(file.read())
    def double(session):
        return session.run(["y"], {"x": [[1, 2, 3, 4]]})[0].sum()
"""


def test_without_tensorflow_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["tensorflow"] = None
        from lifeguard.tf import Session
        try:
            Session.from_graph_def(b"")
        except ImportError as error:
            print(error)
    """
    [line] = children.run_clean(code)
    assert "the extra named tf" in line


@pytest.mark.slow
def test_tensorflow_is_not_imported_and_can_be_later(graph_path):
    code = """
    with load() as session:
        print(double(session), "tensorflow" in sys.modules)
        import tensorflow as tf
        data = open(sys.argv[1], "rb").read()
        square = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
        with tf.Graph().as_default(), tf.compat.v1.Session() as theirs:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
            expected = theirs.run("product:0", {"square:0": square})
        print(np.array_equal(session.run(["product"], {"square": square})[0], expected))
    """
    assert children.run_clean(PRELUDE + code, graph_path, timeout=200) == ["20.0 False", "True"]


@pytest.mark.slow
def test_tensorflow_may_be_imported_first(graph_path):
    code = """
    import tensorflow as tf
    with load() as session:
        print(double(session), tf.add(1, 2).numpy())
    """
    assert children.run_clean(PRELUDE + code, graph_path, timeout=200) == ["20.0 3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        "session.run(['quiet_count'], {'steps': 2**62})",
        "session.run(['product'], {'square': np.ones((500, 500), 'float32')})",
        "load().close()",
    ],
)
def test_exit_with_a_daemon_thread_at_work(graph_path, work):
    code = f"""
    session = load()
    began = threading.Event()
    def serve():
        while True:
            double(session)
            began.set()
            {work}
    threading.Thread(target=serve, daemon=True).start()
    began.wait()
    double(session)
    print("leaving")
    """
    for _ in range(4):
        assert children.run_clean(PRELUDE + code, graph_path) == ["leaving"]


@pytest.mark.slow
def test_a_forked_child_is_refused_and_exits_cleanly(graph_path):
    code = """
    import warnings
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    session = load()
    double(session)
    if not (pid := os.fork()):
        for attempt in (lambda: double(session), load):
            try:
                attempt()
            except lifeguard.ForkedError:
                print("refused")
        session.close()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), double(session))
    """
    assert children.run_clean(PRELUDE + code, graph_path) == ["refused", "refused", "7 20.0"]


@pytest.mark.slow
def test_a_child_may_load_what_its_parent_did_not(graph_path):
    code = """
    import warnings
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    if not (pid := os.fork()):
        with load() as session:
            print(double(session))
        sys.exit()
    print(os.waitpid(pid, 0)[1])
    """
    assert children.run_clean(PRELUDE + code, graph_path) == ["20.0", "0"]


@pytest.mark.slow
def test_new_sessions_work_after_a_shutdown(graph_path):
    code = """
    first = load()
    print(lifeguard.shutdown().destroyed)
    with load() as second:
        print(double(second))
    """
    lines = children.run_clean(PRELUDE + code, graph_path)
    assert lines == ["['tf.Session(GraphDef)', 'TF_Graph']", "20.0"]


@pytest.mark.slow
def test_ctrl_c_lets_the_caller_of_an_interruptible_run_go(graph_path):
    code = """
    import signal
    from tests.platforms import send_signal
    from tests.waiting import LIMIT, in_thread

    def press():
        session.run(["started"], {})
        send_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with load() as session:
        print(*session.run(["y"], {"x": [[1, 2, 3, 4]]}, interruptible=True)[0].sum(1))
        try:
            pressing = in_thread(press)
            session.run(["count"], {"steps": 2**62}, interruptible=True)
        except KeyboardInterrupt:
            pressing.result(LIMIT)
            print(double(session))
    print(session.handle.destroyed)
    """
    assert children.run_clean(PRELUDE + code, graph_path) == ["20.0", "20.0", "True"]
