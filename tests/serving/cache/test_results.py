"""What becomes of a result, and of its memory, when its entry is evicted."""

import contextlib
import os
import platform
import sqlite3
import threading

import pytest

import lifeguard
from lifeguard import Cache, ClosedError, DestroyError, Handle
from tests.children import UNPOISONED, run_clean
from tests.waiting import LIMIT, in_thread, until


class Reader:
    def __init__(self, key):
        self.closes = 0

    def close(self):
        self.closes += 1


@pytest.mark.parametrize("how", ["room", "evict", "reload", "idle", "close"])
def test_a_result_is_closed_once_however_it_leaves(how):
    with Cache(Reader, budget=1 + (how == "reload"), idle=0 if how == "idle" else None) as cache:
        with cache.lease("a") as reader:
            assert reader.closes == 0
        if how == "room":
            cache.lease("b").release()
        elif how in ("evict", "reload"):
            getattr(cache, how)("a")
        elif how == "close":
            cache.close()
        until(lambda: reader.closes)
    assert reader.closes == 1


def test_a_result_is_not_closed_under_a_lease():
    with Cache(Reader, budget=1) as cache:
        with cache.lease("a") as reader:
            cache.evict("a")
            assert reader.closes == 0
        until(lambda: reader.closes == 1)


def test_a_results_close_may_still_use_what_load_made(tmp_path):
    class Journal:
        def __init__(self, path):
            self.db = lifeguard.proxy(sqlite3.connect(path, check_same_thread=False))
            self.db.execute("create table lines (text)")

        def close(self):
            self.db.commit()
            self.db.close()

    with Cache(Journal, budget=1) as cache, cache.lease(tmp_path / "db") as journal:
        journal.db.execute("insert into lines values ('kept')")
    with lifeguard.proxy(sqlite3.connect(tmp_path / "db")).handle as db, db.lease() as connection:
        assert connection.execute("select * from lines").fetchall() == [("kept",)]
    assert journal.db.handle.destroyed


def test_a_result_that_has_a_handle_is_closed_too():
    class Model(Reader):
        def __init__(self, key):
            super().__init__(key)
            self.handle = Handle(key, id)

    with Cache(Model, budget=1) as cache, cache.lease("a") as model:
        pass
    assert model.closes == 1 and model.handle.destroyed


def test_a_result_that_arrives_after_the_close_is_closed():
    def load(key):
        readers.append(Reader(key))
        assert go_on.wait(LIMIT)
        return readers[0]

    readers, go_on = [], threading.Event()
    with Cache(load, budget=1) as cache:
        caller = in_thread(cache.lease, "a")
        until(lambda: readers)
        cache.close(wait=False)
        go_on.set()
    assert isinstance(caller.exception(LIMIT), ClosedError) and readers[0].closes == 1


def test_a_close_that_fails_is_reported_and_gives_the_room_back(caplog):
    class Stuck(Reader):
        def close(self):
            raise OSError("stuck")

    cache = Cache(Stuck, budget=1)
    cache.lease("a").release()
    cache.lease("b", timeout=LIMIT).release()
    assert "stuck" in caplog.text
    with pytest.raises(DestroyError):
        cache.close()


class AsyncReader:
    async def close(self):
        raise AssertionError


@pytest.mark.parametrize("result", [Reader, os, AsyncReader()], ids=type)
def test_a_class_a_module_and_an_async_close_are_left_alone(result):
    with Cache(lambda key: result, budget=1) as cache, cache.lease("a") as value:
        assert value is result


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps what is freed")
@pytest.mark.parametrize("is_control", [False, True])
def test_the_memory_of_any_result_goes_back_to_the_system(is_control):
    code = f"""
        import time, lifeguard
        from lifeguard._platform import heap

        if {is_control}:
            heap.Footprint.give_back = lambda *_, **__: None

        def load(key):
            blocks = [bytearray(b"x") * 4000 for _ in range(24_000)]
            pins.extend(blocks[::-2000])  # so that free() alone can give nothing back
            return blocks

        pins, before = [], heap._resident()
        with lifeguard.Cache(load, budget=1) as cache:
            cache.lease("a").release()
            loaded = heap._resident() - before
            cache.evict("a")
            limit = time.monotonic() + (0.3 if {is_control} else 20)
            while heap._resident() - before > loaded / 4 and time.monotonic() < limit:
                time.sleep(0.01)
            print(loaded > 64 << 20, heap._resident() - before <= loaded / 4)
    """
    assert run_clean(code, env=UNPOISONED) == [f"True {not is_control}"]


@pytest.mark.parametrize("first", ["sound", "broken"])
def test_the_error_says_why_a_handle_that_loads_share_is_closed(first):
    def load(key):
        if not shared:
            shared.append(Handle("tokenizer", None, name="tokenizer"))
            shared.append(Handle("vocabulary", None, owner=shared[0]))
        if key == "broken":
            raise OSError
        return key

    shared = []
    with Cache(load, budget=1, name="models") as cache:
        with contextlib.suppress(OSError):
            cache.lease(first).release()
        cache.lease("second").release()
    cause = f"'tokenizer' was made with no owner inside the load of \"'{first}' in models\""
    for handle in shared:
        with pytest.raises(ClosedError, match=f"{cause}.*make it beforehand"):
            handle.lease()
    assert shared[0].name == "tokenizer"
