"""Ways in which a proxy's object, or its data, could get past the proxy."""

import asyncio
import ctypes
import inspect
import io
import sqlite3

import pytest

from lifeguard import ClosedError, Scope, guarded, proxy
from tests.platforms import C_LIBRARY


class Document:
    def __init__(self):
        self._as_parameter_ = ctypes.create_string_buffer(b"text")
        self.title = "report"

    def close(self):
        return b"the file"

    def descendant(self, depth):
        return Node(self.descendant(depth - 1)) if depth else self

    def record(self):
        return Node(Node(None))


class Node:
    def __init__(self, parent):
        self.parent = parent

    def read(self):
        return "data"


def test_ctypes_gets_the_object_only_under_a_lease():
    strlen = ctypes.CDLL(C_LIBRARY).strlen
    with Scope() as scope:
        document = proxy(Document(), owner=scope)
        with pytest.raises(ctypes.ArgumentError, match=r"cannot be passed to ctypes.*guarded"):
            strlen(document)
        assert guarded(strlen)(document) == 4
        with document.handle.lease() as raw:
            assert strlen(raw) == 4


def test_an_error_from_c_says_that_it_was_given_a_proxy():
    connection = proxy(sqlite3.connect(":memory:"))
    with pytest.raises(TypeError, match="not proxy of Connection"):
        sqlite3.Cursor(connection)
    connection.close()


@pytest.mark.parametrize("is_async", [False, True])
def test_close_returns_what_the_objects_close_did_once(is_async):
    document = proxy(Document())
    assert (asyncio.run(document.aclose()) if is_async else document.close()) == b"the file"
    assert document.close() is None and proxy(io.BytesIO()).close() is None


def test_that_result_waits_if_the_owner_closed_first():
    with Scope() as scope:
        document = proxy(Document(), owner=scope)
    assert document.close() == b"the file"


@pytest.mark.parametrize("depth", [1, 2, 10])
def test_a_result_is_guarded_though_its_link_to_the_object_is_indirect(depth):
    document = proxy(Document())
    node, unrelated = document.descendant(depth), document.record()
    assert node.read() == "data"
    document.close()
    with pytest.raises(ClosedError):
        node.read()
    assert type(unrelated) is Node and unrelated.read() == "data"


def test_dir_has_the_objects_own_attributes():
    document = proxy(Document())
    assert dict(inspect.getmembers(document))["title"] == "report"
    document.close()
    assert "descendant" in dir(document)
