"""What crosses, and what a stand-in forwards."""

import asyncio
import copy
import os
import sqlite3
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import lifeguard
from lifeguard._isolation.link import KEPT
from tests.children import run_clean
from tests.isolation.processes import descendants


def test_methods_and_attributes_are_those_of_the_object_in_the_worker(shared):
    before = shared.calls
    assert shared.echo(value={"a": [1]}) == {"a": [1]}
    assert (shared.calls, shared.label) == (before + 1, "engine")
    assert (shared.pid,) == lifeguard.usage(shared).pids != (os.getpid(),)
    assert "echo" in dir(shared) and not hasattr(shared, "missing")


def test_a_stand_in_refuses_what_it_could_not_do_right(shared):
    with pytest.raises(AttributeError, match="set it in the factory"):
        shared.label = "other"
    with pytest.raises(TypeError, match="in each process"):
        copy.copy(shared)


def test_special_methods_are_forwarded_only_if_the_object_has_them(shared):
    class Table(dict):
        def __call__(self, key):
            return self[key] + 1

        def __getattr__(self, name):
            if name != "made_up":
                raise AttributeError(name)
            return os.getpid

    with lifeguard.isolate(lambda: Table(a=1)) as table:
        assert (table("a"), table["a"], len(table), "a" in table) == (2, 1, 1, True)
        assert list(table) == ["a"]
        assert (table.made_up(),) == lifeguard.usage(table).pids
    assert not callable(shared)


ARRAYS = {
    "empty": np.zeros((0, 3)),
    "scalar": np.array(2.5),
    "large": np.arange(1 << 20),
    "fortran": np.asfortranarray(np.arange(60.0).reshape(6, 10)),
    "strided": np.arange(100_000)[::3],
    "read-only": np.frombuffer(b"abcd" * 20_000, np.uint8),
    "objects": np.array(["a", None], object),
    "dates": np.array(["2020-01-01"], "datetime64[D]"),
    "records": np.array([(1, 2.0)], [("a", ">i2"), ("b", "f8")]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_comes_back_equal_writable_and_untouched_by_later_calls(shared, name):
    sent = ARRAYS[name]
    got = shared.echo(sent)
    shared.echo(np.full(1 << 20, 7))
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape) and (got == sent).all()
    assert got.flags.writeable and got.flags.aligned
    assert got.flags.f_contiguous or not sent.flags.f_contiguous


def test_large_strings_and_many_buffers_cross_whole(shared):
    value = [b"x" * 300_000, bytearray(b"y" * 300_000), "é" * 300_000, *map(np.arange, range(300))]
    got = shared.echo(value)
    assert got[:3] == value[:3] and all(
        (a == b).all() for a, b in zip(got[3:], value[3:], strict=True)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_the_memory_of_a_very_large_message_is_given_back(shared):
    def shared_bytes():
        with open(f"/proc/{pid}/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if "RssShmem" in line)

    pid = shared.pid
    assert shared.do(len, np.zeros(2 * KEPT, np.uint8)) == 2 * KEPT
    assert KEPT // 2 < shared_bytes() <= KEPT


class Coded(Exception):
    def __init__(self, code, *, where):
        super().__init__(f"code {code} at {where}")
        self.code = code


def fail(make):
    raise make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("k"),
        lambda: Coded(3, where="here"),
        lambda: FileNotFoundError(2, "No such file", "a.onnx"),
        lambda: subprocess.CalledProcessError(1, ["ls"]),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: sqlite3.OperationalError("locked"),
        lambda: ExceptionGroup("several", [ValueError(1)]),
        lambda: lifeguard.DeadlineError("its own"),
    ],
)
def test_an_exception_keeps_its_type_text_and_attributes_and_has_the_traceback(shared, make):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        shared.do(fail, make)
    assert (str(caught.value), vars(caught.value)) == (str(expected), vars(expected))
    assert "in fail" in "".join(traceback.format_exception(caught.value))


def test_an_exception_with_a_part_that_cannot_cross_keeps_the_rest(shared):
    def make():
        error = Coded(3, where="here")
        error.lock = threading.Lock()
        return error

    with pytest.raises(Coded, match="code 3 at here") as caught:
        shared.do(fail, make)
    assert vars(caught.value) == {"code": 3}


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_value_that_cannot_cross_fails_that_call_alone(shared):
    pid = shared.pid
    with pytest.raises(TypeError, match=r"arguments of echo\(\) cannot be sent"):
        shared.echo(threading.Lock())
    with pytest.raises(TypeError, match="of type lock, cannot leave the worker"):
        shared.do(lambda: threading.Lock())
    with pytest.raises(ValueError, match="arguments could not be unpickled"):
        shared.echo(Unloadable())
    with pytest.raises(ValueError, match=r"result of do\(\) could not be unpickled"):
        shared.do(Unloadable)
    assert shared.pid == pid


def test_a_script_needs_no_main_guard_and_its_classes_come_back_as_they_were():
    lines = run_clean("""
        import lifeguard
        print("started")
        scale = 2

        class Point:
            def __init__(self, x): self.x = x
            def scaled(self): return scale * self.x

        class Refused(Exception): pass

        class Model:
            def move(self, point): return Point(point.x + 1)
            def refuse(self): raise Refused("no")

        with lifeguard.isolate(Model) as model:
            point = model.move(Point(1))
            scale = 10
            print(type(point) is Point, point.scaled())
            try:
                model.refuse()
            except Refused as error:
                print(error)
    """)
    assert lines == ["started", "True 20", "no"]


def test_importing_lifeguard_imports_none_of_it_and_a_missing_package_names_the_extra():
    lines = run_clean("""
        import sys, lifeguard
        print(sorted({"cloudpickle", "psutil", "pickle", "select"} & sys.modules.keys()))
        sys.modules["numpy"] = None
        with lifeguard.isolate(dict) as table:
            print(table.get(1, b"no numpy"))
        sys.modules["cloudpickle"] = None
        try:
            lifeguard.isolate(dict)
        except ImportError as error:
            print(error)
    """)
    assert lines == [
        "[]",
        "b'no numpy'",
        "isolate needs cloudpickle: pip install 'lifeguard-handles[isolate]'",
    ]


@pytest.mark.parametrize(
    ("factory", "options", "error", "text"),
    [
        (1, {}, TypeError, "factory must be callable"),
        (dict, {"workers": 0}, ValueError, "workers must be 1 or more"),
        (dict, {"workers": 1.0}, TypeError, "workers must be an int"),
        (dict, {"restart": "no"}, TypeError, "restart must be True or False"),
        (dict, {"memory_limit": 0}, ValueError, "memory_limit must be more than zero"),
        (dict, {"memory_limit": "1G"}, TypeError, "a number of bytes"),
        (dict, {"grace": -1}, ValueError, "grace must be zero or more"),
        (dict, {"name": 1}, TypeError, "name must be a string"),
        (dict, {"owner": 1}, TypeError, "owner must be a handle"),
        (threading.Lock().locked, {}, TypeError, "the factory cannot be sent to a worker"),
        (lambda: None, {}, ValueError, "the factory returned None"),
        (lambda: asyncio.sleep(0), {}, TypeError, "the factory returned a coroutine"),
        (lambda: 1 / 0, {"workers": 2, "restart": True}, ZeroDivisionError, "by zero"),
        (lambda: os._exit(7), {"restart": True}, lifeguard.CrashedError, "status 7 as it started"),
        (dict, {"memory_limit": 1000}, lifeguard.CrashedError, "passed its memory_limit"),
    ],
)
def test_bad_input_gives_a_clear_error_and_leaves_no_process(factory, options, error, text):
    before = descendants()
    with pytest.raises(error, match=text):
        lifeguard.isolate(factory, **options)
    assert descendants() == before


def test_a_module_that_isolates_its_own_class_on_import_starts_no_endless_chain(tmp_path):
    (tmp_path / "app.py").write_text("import lifeguard\nclass A: ...\nlifeguard.isolate(A)\n")
    [line] = run_clean(
        """
        import sys
        sys.path.insert(0, sys.argv[1])
        try:
            import app
        except RuntimeError as error:
            print(error)
        """,
        tmp_path,
    )
    assert "Call it from a function" in line
