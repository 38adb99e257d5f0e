"""A program written for the released names still runs. Additions are free."""

import json

import pytest

import lifeguard
from tests import children
from tests.released import interface
from tests.released.record import stored

NAMES = stored("names")


def broken(module, now):
    found = {name: interface.breakage(was, now.get(name)) for name, was in NAMES[module].items()}
    return {name: reason for name, reason in found.items() if reason}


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


@pytest.mark.parametrize(
    ("old", "new"),
    [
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
