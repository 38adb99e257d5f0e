from ctypes import c_int, c_void_p
from types import SimpleNamespace

import pytest

from lifeguard import DestroyError, Handle, Library, Scope, StatusKind


@pytest.fixture
def c(path):
    def check(status):
        if code := status_code(status):
            raise OSError(code, "reported")

    with Library(path) as library:
        status_code = library.function("status_code", c_int, [c_void_p])
        create = library.function("status_new", c_void_p, [])
        with library.lease() as raw:  # it stays mapped
            bindings = SimpleNamespace(
                library=library,
                kind=StatusKind(create, library.function("status_free", None, [c_void_p]), check),
                report=library.function("report", None, [c_int, c_void_p]),
                counts=lambda: (raw.statuses_live(), raw.status_misuses()),
            )
        yield bindings


def test_each_destructor_has_its_own_status(c):
    scope = Scope()
    for code in [0, 5, 0] * 100:
        Handle(code, c.report, status=c.kind, owner=scope)
    assert c.counts() == (300, 0)
    c.library.close()
    assert not c.library.destroyed
    with pytest.raises(DestroyError) as raised:
        scope.close()
    assert [error.errno for error in raised.value.errors] == [5] * 100
    assert c.counts() == (0, 0)
    assert c.library.destroyed


def test_control_a_shared_status_is_misused(c):
    with c.kind.new() as shared, shared.lease() as status:
        handle = Handle(0, lambda code: c.report(code, status))
    handle.close()
    assert c.counts() == (0, 1)


def test_checked_gives_a_fresh_status_and_always_frees_it(c):
    with c.kind.checked() as status:
        c.report(0, status)
    with pytest.raises(OSError, match="reported"), c.kind.checked() as status:
        c.report(5, status)
    with pytest.raises(KeyError), c.kind.checked() as status:
        c.report(5, status)
        raise KeyError
    assert c.counts() == (0, 0)


def test_checked_outlasts_the_librarys_close(c):
    with pytest.raises(OSError, match="reported"), c.kind.checked() as status:
        c.report(5, status)
        c.library.close()
    assert c.counts() == (0, 0)
    assert c.library.destroyed


def test_detach_frees_the_status(c):
    assert Handle(5, c.report, status=c.kind).detach() == 5
    assert c.counts() == (0, 0)


def test_status_that_cannot_be_made_leaves_the_value_with_the_caller():
    gone = []
    with Scope() as scope:
        with pytest.raises(ValueError, match="NULL"):
            Handle(1, gone.append, status=StatusKind(lambda: None, print, print), owner=scope)
        assert scope.refs == 1
    assert gone == []


def test_bad_input():
    with pytest.raises(TypeError, match="check"):
        StatusKind(list, print, None)
    with pytest.raises(ValueError, match="destroy is None"):
        Handle(1, None, status=StatusKind(list, print, print))
