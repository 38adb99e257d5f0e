"""Rules of the source that import-linter cannot hold."""

import ast
import re
import sys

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
