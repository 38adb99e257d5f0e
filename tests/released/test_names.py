"""The names and parameters that the last release's docs show still work. Additions are free."""

import asyncio
import json

import pytest

import lifeguard
import lifeguard.audit
import lifeguard.ort
import lifeguard.tf
from tests import children
from tests.ort import models
from tests.released import interface
from tests.released.record import stored

NAMES = stored("names")
# What has been changed on purpose since, with how. The changelog has the upgrade step for each.
CHANGED = {}


def broken(module, now):
    found = {name: interface.breakage(was, now.get(name)) for name, was in NAMES[module].items()}
    return {
        name: reason for name, reason in found.items() if reason and reason != CHANGED.get(name)
    }


@pytest.mark.parametrize("module", interface.MODULES)
def test_names_members_and_arguments(module):
    assert broken(module, interface.describe(module)) == {}


def test_the_twin_has_them_too():
    [now] = children.run_clean(
        """
        import json
        from tests.released import interface
        print(json.dumps(interface.describe("lifeguard")))
        """,
        env={"LIFEGUARD_PURE": "1"},
    )
    assert broken("lifeguard", json.loads(now)) == {}


def test_a_destroy_error_has_its_errors():
    with pytest.raises(lifeguard.DestroyError) as caught:
        lifeguard.Handle("not a number", int).close()
    assert [type(error) for error in caught.value.errors] == [ValueError]


def test_a_leak_error_has_its_leaks():
    with lifeguard.Scope() as scope:
        with pytest.raises(lifeguard.audit.LeakError) as caught, lifeguard.audit.no_leaks():
            lifeguard.Handle(1, int, name="left open", owner=scope)
        assert [leak.name for leak in caught.value.leaks] == ["left open"]


@pytest.mark.slow
def test_a_tensorflow_error_has_its_code_and_message():
    with pytest.raises(lifeguard.tf.TensorFlowError) as caught:
        lifeguard.tf.Session.from_graph_def(b"not a graph")
    assert (caught.value.code, type(caught.value.message)) == (3, str)


def missing(obj, names):
    return [name for name in names.split() if not hasattr(obj, name)]


def test_the_fields_of_a_caches_statistics():
    with lifeguard.Cache(lambda key: lifeguard.Handle(key, int), budget=1) as cache, cache.lease(1):
        stats = cache.stats()
    assert not missing(stats, "budget used hits misses loads evictions waiting entries")
    assert not missing(stats.entries[0], "key state size leases age idle")


def test_aload_takes_the_constructors_arguments():
    loading = lifeguard.ort.InferenceSession.aload(models.tiny(), None, name="mine")
    with asyncio.run(loading) as session:
        assert session.handle.name == "mine"


def test_the_members_of_a_runtimes_session():
    with lifeguard.ort.Runtime() as runtime:
        session = runtime.session(models.tiny())
        assert not missing(session, "run arun submit cancel close aclose share closed handle")
        assert not missing(session, "get_inputs get_outputs get_overridable_initializers")
        assert not missing(session.get_inputs()[0], "name type shape dtype")


def test_an_awaitable_may_become_a_coroutine_function(monkeypatch):
    async def ashutdown(*, timeout=5.0): ...

    async def aclose(self, *, cancel=True, timeout=None): ...

    monkeypatch.setattr(lifeguard, "ashutdown", ashutdown)
    monkeypatch.setattr(lifeguard.Closeable, "aclose", aclose)
    assert broken("lifeguard", interface.describe("lifeguard")) == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a=Ellipsis)", "(a=None)"),
        ("(a, *, b=1)", "(a, c=2, *, d=3, b=1)"),
        ("(a, *, b=1)", "(a=None, b=1)"),
        ("(a, /)", "(b, **more)"),
        ("(*a)", "(*b, c=1)"),
        ("class Handle", "class Handle Closeable"),
    ],
)
def test_an_addition_passes(old, new):
    assert interface.breakage(old, new) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a)", None),
        ("(a)", "(b)"),
        ("(a)", "(a, /)"),
        ("(a)", "(*, a)"),
        ("(a)", "(a, b)"),
        ("(a)", "(*args, **kwargs)"),
        ("(a, b)", "(b, a)"),
        ("(a=1)", "(a=True)"),
        ("(a=1)", "(a)"),
        ("(a=Ellipsis)", "(a)"),
        ("(*a)", "(b=1, *a)"),
        ("(**a)", "()"),
        ("()", "attribute"),
        ("attribute", "()"),
        ("classmethod (a)", "(a)"),
        ("class TimeoutError OSError", "class OSError"),
    ],
)
def test_any_other_change_fails(old, new):
    assert interface.breakage(old, new)
