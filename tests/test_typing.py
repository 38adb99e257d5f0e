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
