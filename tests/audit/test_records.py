"""The core's read-only view, which is all that the audit knows of a handle."""

import gc
import weakref

import pytest

from lifeguard import Handle
from lifeguard._core.records import current_holder, live_records, with_dependencies


def record_named(name):
    [record] = [record for record in live_records() if record.name == name]
    return record


def test_a_record_shows_the_edges_of_its_handle():
    with (
        Handle(1, None, name="records: library") as library,
        Handle(2, None, name="records: db", needs=[library]) as db,
        Handle(3, None, name="records: query", owner=db),
    ):
        needed, owner, child = [record_named(f"records: {n}") for n in ("library", "db", "query")]
        assert needed.id < owner.id < child.id
        assert (child.owner, owner.owner) == (owner, None)
        assert (owner.needs(), owner.dependants()) == ([needed], [child])
        assert with_dependencies([child]) == {needed, owner, child}


def test_a_record_follows_its_handle_from_leased_to_done():
    handle = Handle(1, int, name="records: leased")
    record = record_named(handle.name)
    with handle.lease():
        handle.close(wait=False)
        assert (record.is_in_use, record.is_closed, record.is_done) == (True, True, False)
        [lease] = record.leases()
        assert lease.is_call
        assert lease.holder == current_holder()
    assert (record.is_in_use, record.is_done) == (False, True)
    assert record not in live_records()


def test_a_record_neither_changes_its_handle_nor_keeps_it_alive():
    handle = Handle(1, None, name="records: dropped")
    record, alive = record_named(handle.name), weakref.ref(handle)
    with pytest.raises(AttributeError):
        record.is_closed = True
    del handle
    gc.collect()
    assert alive() is None
    assert record.is_done
