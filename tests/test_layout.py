"""Rules of the source that import-linter cannot hold."""

import ast
import dis
import re
import sys
from types import CodeType

import pytest

from tests.children import ROOT

# Documented, in spite of the underscore.
PUBLIC = {"_thread", "os._exit"}


def private_names(source):
    """The private modules of the standard library, and private names in its modules, in use."""
    tree, modules = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for node in ast.walk(tree):
        is_dotted = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        if is_dotted and node.value.id in modules:
            yield f"{node.value.id}.{node.attr}"


def violations(source):
    return {
        name
        for name in private_names(source)
        if (parts := name.split("."))[0] in sys.stdlib_module_names
        and any(part.startswith("_") and not part.endswith("__") for part in parts)
        and not (name in PUBLIC or parts[0] in PUBLIC)
    }


def test_private_names_of_the_standard_library_are_used_in_one_module():
    found = {
        path.relative_to(ROOT).as_posix(): names
        for path in (ROOT / "lifeguard").rglob("*.py")
        if (names := violations(path.read_text(encoding="utf-8")))
    }
    assert list(found) == ["lifeguard/_platform/stdlib.py"], found


def test_control_they_are_noticed():
    source = "import sys, _ctypes\nfrom os import _exit, _wrap_close\nsys._getframe()"
    assert violations(source) == {"_ctypes", "os._wrap_close", "sys._getframe"}


def files_with(pattern):
    return {
        path.relative_to(ROOT / "lifeguard").as_posix()
        for path in (ROOT / "lifeguard").rglob("*.py")
        if re.search(pattern, path.read_text(encoding="utf-8"))
    }


def test_only_the_gate_and_the_core_touch_a_node():
    folders = {path.split("/")[0] for path in files_with(r"\._node\b")}
    assert folders == {"_core", "_gate"}


def test_threads_start_in_one_module():
    found = files_with(r"\bthreading\.(Thread|Timer)\(|\bstart_new_thread\(")
    assert {path for path in found if not path.startswith("_cli/")} == {"_platform/threads.py"}


LOOPS = ast.While, ast.For, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp
SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp


def cleans_up(node):
    if isinstance(node, ast.With | ast.AsyncWith):
        return "suppress(" not in ast.unparse(node.items[0])
    if isinstance(node, ast.Try):
        return node.finalbody or any("BaseException" in ast.unparse(h.type) for h in node.handlers)
    return False


def guarded_loops(node, is_guarded=False):
    """The lines of loops that are inside a block which has to clean up after an interrupt."""
    if is_guarded and isinstance(node, LOOPS):
        yield from range(node.lineno, node.end_lineno + 1)
    for child in ast.iter_child_nodes(node):
        is_inside = cleans_up(node) and child in node.body
        yield from guarded_loops(child, is_inside or (is_guarded and not isinstance(node, SCOPES)))


def bare_jumps(code):
    """The lines with a jump back, where signals are handled, that no handler covers."""
    bytecode = dis.Bytecode(code)
    for step in bytecode:
        is_covered = any(e.start <= step.offset < e.end for e in bytecode.exception_entries)
        if step.opname == "JUMP_BACKWARD" and not is_covered:
            yield step.positions.lineno
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name != "<genexpr>":
            yield from bare_jumps(inner)


def escapes(source):
    return set(guarded_loops(ast.parse(source))) & set(bare_jumps(compile(source, "", "exec")))


@pytest.mark.skipif(sys.version_info < (3, 13), reason="signals are handled after the jump")
def test_no_loop_lets_an_interrupt_past_the_block_around_it():
    paths = set(ROOT.glob("lifeguard/**/*.py")) - set(ROOT.glob("lifeguard/_cli/**/*.py"))
    paths -= {
        ROOT / "lifeguard/_isolation" / name for name in ("boot.py", "worker.py")
    }  # no Ctrl-C
    found = {path: escapes(path.read_text("utf-8")) for path in paths}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.skipif(sys.version_info[:2] not in [(3, 13), (3, 14)], reason="others cover the jump")
def test_control_a_loop_that_ends_in_an_if_does():
    assert escapes("with lock:\n for x in xs:\n  if x: f()")
