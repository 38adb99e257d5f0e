import textwrap

import pytest

from tests import children

SETUP = """
import gc, os, sys, warnings
import numpy as np
import onnxruntime
import lifeguard
from lifeguard.ort import InferenceSession
from tests.waiting import until
from tests.ort.runs import native_session, threads, until_running, with_threads

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
path = sys.argv[1]
three, forever = {"steps": np.array(3)}, {"steps": np.array(2**62)}

def in_child(function):
    sys.stdout.flush()
    if pid := os.fork():
        print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    else:
        function()
        sys.exit()

def refusal(function, *args):
    try:
        function(*args)
    except lifeguard.LifeguardError as error:
        return type(error).__name__
"""


@pytest.fixture
def run(slow_path):
    return lambda body: children.run_clean(SETUP + textwrap.dedent(body), slow_path)


def test_control_a_stock_session_breaks_the_childs_exit(slow_path):
    body = """
        import signal
        sessions = [onnxruntime.InferenceSession(path, with_threads(4))]
        in_child(lambda: (signal.alarm(2), sessions.clear()))
    """
    assert children.run(SETUP + textwrap.dedent(body), slow_path).stdout.startswith("status -")


def test_a_child_reloads_while_the_parent_is_in_mid_run(run):
    lines = run(
        """
        scope = lifeguard.Scope()
        session = InferenceSession(os.path.relpath(path), with_threads(4), owner=scope)
        share, binding, inherited = session.share(), session.io_binding(), native_session(session)
        parents = session.submit(None, forever, timeout=3600)
        until_running()

        def child():
            os.chdir("/")
            assert not session.closed and session.get_inputs()[0].name == "steps"
            assert len(threads()) == 1  # nothing has been loaded yet
            assert session.get_providers() and session._sess
            until(lambda: len(threads()) == 4)
            assert session.run(None, three) == [3]
            assert share._sess is session._sess is not inherited()
            assert refusal(binding.bind_output, "y") == "ForkedError"
            assert refusal(session.submit(None, forever, timeout=0.01).result) == "DeadlineError"
            in_child(lambda: print(*session.run(None, three)))
            own = native_session(session)
            session.close()
            share.close()
            assert own() is None and inherited() is not None

        for _ in range(2):
            in_child(child)
        print(parents.done(), *session.run(None, three))
        """
    )
    assert lines == ["3.0", "status 0", "status 0"] * 2 + ["False 3.0"]


def test_each_policy_lets_the_child_close_drop_and_exit(run):
    lines = run(
        """
        def use():
            print(refusal(sessions[0].run, None, three))
            refusal(sessions[0].set_providers, ["CPUExecutionProvider"])
            sessions[0].close()
            print(sessions[0].closed)
            drop()

        def drop():
            sessions.clear()
            gc.collect()

        for policy in "reload", "reuse", "invalidate":
            sessions = [InferenceSession(path, with_threads(4), after_fork=policy)]
            in_child(use)
            in_child(drop)
        """
    )
    ending = ["True", "status 0", "status 0"]
    assert lines == ["None", *ending, "None", *ending, "ForkedError", *ending]


def test_a_child_refuses_a_changed_file_and_a_closed_session(run):
    lines = run(
        """
        with open(path, "rb") as file:
            model = file.read()
        from_file, from_bytes = InferenceSession(path), InferenceSession(model)
        reused = InferenceSession(path, after_fork="reuse")
        closed = from_bytes.share()
        closed.close()
        with open(path, "ab") as file:
            file.write(b"more")
        sessions = from_file, from_bytes, reused, closed
        in_child(lambda: print([refusal(session.run, None, three) for session in sessions]))
        """
    )
    assert lines == ["['ForkedError', None, None, 'ClosedError']", "status 0"]
