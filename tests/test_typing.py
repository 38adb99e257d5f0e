"""What a user's type checker sees."""

import re

import pytest

from tests.children import run

PROGRAM = """
import ctypes, lifeguard

def use(handle: lifeguard.Handle[ctypes.c_void_p]) -> None:
    with handle as same, handle.share().lease() as value:
        reveal_type(value)
        reveal_type(same.detach())

reveal_type(lifeguard.Handle(3, print).lease().value)
reveal_type(lifeguard.ThreadPool(1).submit(len, "a").result())
lifeguard.Handle(3, print, owner=lifeguard.Scope(), destroy_on=lifeguard.ThreadPool(1))
lifeguard.Handle(3, print, at_exit="never")
"""


@pytest.mark.slow
def test_lease_has_the_type_of_the_value(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    output = run("from mypy.main import main; main()", tmp_path / "user.py", timeout=240).stdout
    revealed = re.findall(r'Revealed type is "(?:\w+\.)?(.*)"', output)
    assert revealed == ["c_void_p", "c_void_p", "int", "int"]
    assert re.findall(r'error: Argument "(\w+)"', output) == ["at_exit"]
    assert output.count("error:") == 1


WRAPPING = """
import ctypes, sqlite3, lifeguard

class Surface(lifeguard.Closeable):
    def __init__(self) -> None:
        self.handle = lifeguard.Handle(3, print)

@lifeguard.guarded
def scale(pointer: int, factor: float = 1, *, label: str = "") -> bytes:
    return b""

@lifeguard.guarded
def save(path: str, pointer: int) -> None:
    pass

number, text = lifeguard.Handle(3, scale, cancel=scale), lifeguard.Handle("a", print)
reveal_type(scale(number, 2.0, label="x"))  # bytes
scale(3), scale(pointer=3), scale(Surface()), scale(number, factor=2)
save("a", number)
save(text, Surface())
scale(text)  # error
scale(number, "twice")  # error
scale(number, colour=1)  # error
save("a")  # error

libc = lifeguard.Library.wrap(ctypes.CDLL(None))
libc.functions.free(number)
libc.function("free", None, [ctypes.c_void_p]).errcheck = print
lifeguard.guarded(ctypes.CDLL(None).strerror).restype = ctypes.c_char_p
reveal_type(number.view(8).nbytes)  # int
number.view("8")  # error
number.need("source", Surface())
number.transfer(to=Surface())
number.transfer(to=3)  # error

db = lifeguard.proxy(sqlite3.connect(""), cancel="interrupt", children=[sqlite3.Cursor])
reveal_type(db.execute("SELECT 1"))  # Cursor
db.exec("SELECT 1")  # error
db.execute(1)  # error
"""


@pytest.mark.slow
def test_types_carry_through_guarded_functions_and_proxies(tmp_path):
    """A line's comment says what mypy has to say of it."""
    pytest.importorskip("mypy")
    (user := tmp_path / "user.py").write_text(WRAPPING)
    output = run("from mypy.main import main; main()", "--strict", user, timeout=240).stdout
    said = re.findall(r'user.py:(\d+): (?:(error)|note: Revealed type is "(?:\w+\.)?(.*)")', output)
    lines = enumerate(WRAPPING.splitlines(), 1)
    expected = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert {int(number): error or kind for number, error, kind in said} == expected, output
