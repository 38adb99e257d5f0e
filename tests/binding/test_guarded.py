import contextlib
import copy
import ctypes
import logging
import pickle
import types
import weakref

import cffi
import pytest

from lifeguard import ClosedError, Handle, guarded
from tests.platforms import C_LIBRARY

# An audit would send these calls down the slow path.
pytestmark = pytest.mark.lifeguard(allow=["*"])


def test_handles_are_leased_and_replaced_by_their_values(gone):
    @guarded
    def function(*args, **kwargs):
        """Its docstring."""
        return args, kwargs, a.leases

    logger = logging.getLogger()  # its `.handle` is a method
    with gone("a") as a:
        wrapper = types.SimpleNamespace(handle=a)
        assert function(1, a, logger, wrapper) == ((1, "a", logger, "a"), {}, 2)
        assert function(a, function=a) == (("a",), {"function": "a"}, 2)
        assert function(*[a] * 40) == (("a",) * 40, {}, 40)
        assert a.leases == 0
    assert (function.__name__, function.__doc__) == ("function", "Its docstring.")


def test_failure_releases_every_lease(gone):
    with gone("closed") as closed:
        pass
    with gone("a") as a:
        with pytest.raises(ClosedError, match="'closed'"):
            guarded(print)(a, closed)
        with pytest.raises(ValueError, match="'a'"):
            guarded(int)(a)
        assert a.leases == 0


def test_close_during_the_call_is_put_off(gone):
    a = gone("a")
    assert guarded(lambda _: (a.close(), gone[:]))(a) == (None, [])
    assert gone == ["a"]


def test_binds_only_if_the_function_does():
    class Number:
        handle = Handle(-3, None)
        doubled = guarded(lambda value: 2 * value)
        c_abs = guarded(ctypes.CDLL(C_LIBRARY).abs)

    number = Number()
    with number.handle:
        assert (number.doubled(), number.c_abs(number)) == (-6, 3)


@guarded
def at_module_level():
    pass


def test_is_copied_and_pickled_like_a_function():
    for same in (
        copy.deepcopy,
        lambda f: pickle.loads(pickle.dumps(f)),
        lambda f: weakref.ref(f)(),
    ):
        assert same(at_module_level) is at_module_level


def test_cffi_pointer_is_not_read_through():
    ffi = cffi.FFI()
    ffi.cdef("struct request { int handle; };")
    null = ffi.cast("struct request *", 0)
    assert guarded(bool)(null) is False


def test_refuses_what_would_run_after_the_lease():
    async def coroutine():
        pass

    def generator():
        yield

    for function in (coroutine, generator, contextlib.contextmanager(generator), 3):
        with pytest.raises(TypeError):
            guarded(function)
