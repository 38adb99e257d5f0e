import asyncio
import ctypes
from contextvars import Context
from types import SimpleNamespace

import pytest

from lifeguard import ClosedError, Handle, Library, Scope, adopt
from tests.callers import Call
from tests.platforms import C_LIBRARY
from tests.waiting import LIMIT, in_thread


def test_it_owns_what_the_factory_made_without_an_owner():
    def factory():
        made = SimpleNamespace(first=Handle("first", gone.append), library=Library.wrap(c_library))
        made.child = Handle("child", gone.append, owner=made.first)
        made.owned = Handle("owned", gone.append, owner=scope)
        # An empty context, as a free-threaded Python gives a new thread a copy of ours.
        made.elsewhere = in_thread(Context().run, Handle, "elsewhere", gone.append).result(LIMIT)
        return made

    gone, c_library = [], ctypes.CDLL(C_LIBRARY)
    with Scope() as scope:
        with adopt(factory, close=lambda _: gone.append("result")) as whole:
            made = whole.lease().value
        assert gone == ["child", "first", "result"]
        with made.library, made.elsewhere:
            assert not (made.library.closed or made.elsewhere.closed or made.owned.closed)


def test_it_nests():
    gone = []
    with adopt(lambda: adopt(lambda: Handle("inner", gone.append))):
        pass
    assert gone == ["inner"]


@pytest.mark.parametrize(
    ("result", "error"), [(lambda: 1 / 0, ZeroDivisionError), (print, ValueError)]
)
def test_a_failed_factory_leaves_nothing(result, error):
    def factory():
        made.append(Handle("made", gone.append))
        return result()

    made, gone = [], []
    with pytest.raises(error):
        adopt(factory)
    assert gone == ["made"]


def test_a_failed_factory_stops_the_calls_that_it_began():
    def factory():
        made.append(Handle("made", gone.append))
        calls.append(Call(made[0], cancellable=True))
        raise OSError

    made, calls, gone = [], [], []
    assert isinstance(in_thread(adopt, factory).exception(2 * LIMIT), OSError)
    assert calls[0].lease.cancelled and gone == ["made"]
    calls[0].finish()


def test_the_parts_go_first_when_the_owner_closes_meanwhile():
    def factory():
        part = Handle("part", gone.append)
        owner.close(wait=False)
        return [part]

    gone = []
    with (owner := Handle("owner", gone.append)).lease(), pytest.raises(ClosedError):
        adopt(factory, close=lambda _: gone.append("result"), owner=owner)
    assert gone == ["part", "result", "owner"]


def test_a_closed_owner_is_refused_before_the_factory_runs():
    with Scope() as scope:
        pass
    with pytest.raises(ClosedError):
        adopt(pytest.fail, owner=scope)


def test_a_task_that_outlives_the_factory_keeps_its_handles():
    async def later():
        return Handle(1, None)

    async def main():
        with adopt(lambda: asyncio.create_task(later())) as whole:
            handle = await whole.lease().value
        with handle:
            assert not handle.closed

    asyncio.run(main())


@pytest.mark.parametrize("arguments", [{"factory": 3}, {"close": 3}, {"name": 3}, {"owner": 3}])
def test_bad_input(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        adopt(**{"factory": pytest.fail, **arguments})


@pytest.mark.lifeguard(allow=["dropped"])
def test_dropping_it_closes_what_it_owns():
    gone = []
    with pytest.warns(ResourceWarning, match="dropped"):
        adopt(lambda: [Handle("part", gone.append)], name="dropped")
    assert gone == ["part"]
