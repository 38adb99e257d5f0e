import ctypes
import sys
from functools import partial

import pytest

from lifeguard import Handle, StatusKind, guarded

ADDRESS = 0x1234_8765_4321

pytestmark = pytest.mark.lifeguard(allow=["*"])  # an audit would send calls down the slow path


@pytest.fixture
def undeclared():
    """A C function with no argtypes, and the list of the pointers that it was given."""
    seen = []
    target = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)

    class Function(ctypes._CFuncPtr):
        _flags_, _restype_ = ctypes._FUNCFLAG_CDECL, None

    yield ctypes.cast(target, Function), seen


@pytest.mark.skipif(sys.platform == "win32", reason="there ctypes refuses it")
def test_control_ctypes_cuts_a_pointer(undeclared):
    function, seen = undeclared
    function(ADDRESS)
    assert seen != [ADDRESS]


@pytest.mark.parametrize("wrap", [lambda f: f, partial, guarded])
def test_a_pointer_arrives_whole(wrap, undeclared):
    function, seen = undeclared
    with Handle(ADDRESS, wrap(function)) as handle:
        for _ in range(2):
            guarded(wrap(function))(handle)
    with StatusKind(lambda: ADDRESS, wrap(function), wrap(function)).checked():
        pass
    assert seen == [ADDRESS] * 5


def test_a_cancel_hook_gets_it_whole(undeclared):
    function, seen = undeclared
    handle = Handle(ADDRESS, None, cancel=function)
    with handle.lease():
        handle.close()
    assert set(seen) == {ADDRESS}


def test_types_set_on_a_guarded_function_take_effect(undeclared):
    function, seen = undeclared
    wrapper = guarded(function)
    with Handle(ADDRESS, None) as handle:
        wrapper.argtypes, wrapper.errcheck = [ctypes.c_void_p], lambda *_: "checked"
        assert (wrapper(handle), function.argtypes) == ("checked", [ctypes.c_void_p])
        wrapper.argtypes = None
        wrapper(handle)
    assert seen == [ADDRESS] * 2
