import ctypes
import gc
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_void_p

import cffi
import pytest

from lifeguard import BusyError, ClosedError, Handle, Limit, Lock, Scope, adopt
from tests.children import run
from tests.waiting import LIMIT, in_thread

ffi = cffi.FFI()


@pytest.fixture
def memory():
    return ctypes.create_string_buffer(b"abcdefgh", 8)


@pytest.fixture
def block(memory):
    with Handle(ctypes.addressof(memory), int, name="block") as handle:
        yield handle


def test_it_is_the_memory_itself(block, memory):
    view = block.view(4)
    view[0] = ord("A")
    memory[1] = b"B"
    assert (bytes(view), view.format, memory.raw) == (b"ABcd", "B", b"ABcdefgh")
    assert bytes(block.view(2, address=ctypes.addressof(memory) + 6)) == b"gh"
    assert bytes(block.view(0)) == b""
    with pytest.raises(TypeError, match="read-only"):
        block.view(4, readonly=True)[0] = 0


@pytest.mark.parametrize(
    "convert",
    [
        c_void_p,
        c_char_p,
        lambda address: ctypes.cast(address, POINTER(c_int32)),
        (c_size_t * 1).from_address,
        lambda address: ffi.cast("void *", address),
        lambda address: ffi.cast("char (*)[8]", address)[0],
    ],
)
def test_each_kind_of_pointer(block, memory, convert):
    pointer = convert(ctypes.addressof(memory))
    with Handle(pointer, None) as handle:
        assert bytes(handle.view(8)) == bytes(block.view(8, address=pointer)) == b"abcdefgh"


@pytest.mark.parametrize(
    "derive",
    [
        lambda view: view[2:],
        lambda view: view.cast("I"),
        lambda view: ffi.from_buffer(view),
        lambda view: c_int32.from_buffer(view),
        lambda view: pytest.importorskip("numpy").frombuffer(view, "u2").reshape(2, 2).T[0],
        lambda view: pytest.importorskip("numpy").ndarray((2, 4), "u1", view),
    ],
)
def test_the_destructor_waits_for_what_is_made_from_it(block, derive):
    derived = derive(block.view(8))
    block.close()
    gc.collect()
    assert block.closed and not block.destroyed
    del derived
    assert block.destroyed


def test_releasing_the_view_is_enough(block):
    with block.view(8, readonly=True) as view:
        block.close()
        assert not block.destroyed
    assert block.destroyed and "released" in repr(view)


def test_it_outlasts_the_owner_and_the_handle_object(memory):
    gone = []
    with Scope() as scope, Handle("pool", gone.append, owner=scope) as pool:
        view = Handle(ctypes.addressof(memory), gone.append, owner=pool, warn=False).view(8)
    assert gone == []
    del view
    assert gone == [ctypes.addressof(memory), "pool"]


def test_it_keeps_an_address_that_owns_its_memory(block):
    view = block.view(3, address=ffi.new("char[]", b"xyz"))
    others = [ffi.new("char[]", b"---") for _ in range(10)]
    assert bytes(view) == b"xyz" and others


def test_no_adopter_can_close_it(block):
    with adopt(lambda: block.view(8)) as adopter, adopter.lease() as view:
        pass
    block.close()
    assert not block.destroyed
    view.release()
    assert block.destroyed


def test_it_delays_what_the_memory_is_transferred_to(block):
    with Handle(1, int) as heir:
        view = block.view(8)
        block.transfer(to=heir)
    assert not heir.destroyed
    del view
    assert heir.destroyed


def test_a_viewed_resource_cannot_be_detached(block):
    with block.view(1), pytest.raises(BusyError):
        block.detach()


@pytest.mark.parametrize("lock", [Lock(), Limit(1)], ids=["Lock", "Limit"])
def test_it_does_not_wait_for_the_lock(memory, lock):
    with Handle(memory, None, lock=lock) as handle, handle.lease():
        assert in_thread(lambda: bytes(handle.view(1))).result(LIMIT) == b"a"


@pytest.mark.parametrize(
    ("nbytes", "address", "error", "message"),
    [
        (-1, 8, ValueError, "zero or more, not -1"),
        (1.0, 8, TypeError, "nbytes must be an integer"),
        (True, 8, TypeError, "nbytes must be an integer"),
        (2**64, 8, ValueError, "cannot be in memory"),
        (1, -8, ValueError, "cannot be in memory"),
        (1, 0, ValueError, "NULL"),
        (1, None, ValueError, "NULL"),
        (1, c_void_p(), ValueError, "NULL"),
        (1, ffi.NULL, ValueError, "NULL"),
        (1, b"bytes", TypeError, "address must be"),
        (1, ffi.cast("int", 5), TypeError, "address must be"),
        (5, (c_int32 * 1)(), ValueError, "only 4"),
        (5, ffi.new("char[4]"), ValueError, "only 4"),
    ],
)
def test_misuse_changes_nothing(block, nbytes, address, error, message):
    with pytest.raises(error, match=message):
        block.view(nbytes, address=address)
    assert (block.refs, block.leases) == (1, 0)


@pytest.mark.parametrize("null", [None, 0, c_void_p(), ffi.NULL])
def test_an_empty_buffer_at_null_is_an_empty_view(block, null):
    assert block.view(0, address=null).tobytes() == b""


def test_a_handle_that_is_closed_null_or_no_pointer(block):
    with block.view(1):
        block.close()
        with pytest.raises(ClosedError, match="'block'"):
            block.view(1)
    with Handle(0, None) as null, pytest.raises(ValueError, match="NULL"):
        null.view(1)
    with Handle("text", None) as text, pytest.raises(TypeError, match="pass address="):
        text.view(1)


def test_it_stays_valid_after_the_exit():
    code = """
        import atexit
        atexit.register(lambda: print(bytes(view)))  # runs after lifeguard's hook
        import ctypes, lifeguard
        memory = ctypes.create_string_buffer(b"abc")
        other = lifeguard.Handle("other", print)
        block = lifeguard.Handle(memory, lambda _: ctypes.memset(memory, 0, 3), name="block")
        view = block.view(3)
    """
    result = run(code)
    assert (result.returncode, result.stdout) == (0, "other\nb'abc'\n")
    assert result.stderr == "lifeguard: kept by a view at exit, so not destroyed: 'block'\n"
