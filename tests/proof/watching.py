"""Making every access to shared memory a step of the scheduler.

The real source is compiled with three additions, none of which changes what it does:

- `x.a` becomes `touch(x, "a").a`, unless no code sets an attribute `a` after `__init__`.
- Each list, dict and set that it makes is of a subclass whose methods take a step first.
- Calling a weak reference takes a step.

So a thread can be preempted between any two such accesses, also within a line, as it can on a
free-threaded interpreter. One operation on a container is atomic, as it is there.
"""

import ast
import builtins
import math
import os
import queue
import sys
import threading
import time
import weakref
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

from tests.children import ROOT

from . import scheduler

_MODULES = ("lifeguard", "tests.proof.ledger", "tests.proof.mutants", "tests.proof.races")

_READS = "__contains__ __getitem__ __iter__ __len__ __reversed__ copy get index items keys values"
_WRITES = (
    "__delitem__ __iadd__ __ior__ __setitem__ add append clear discard extend insert pop popitem "
    "remove reverse setdefault sort update"
)


def _watched(base):
    def stepping(method, writes):
        def call(self, *args, **kwargs):
            scheduler.step(self, None, writes)
            return method(self, *args, **kwargs)

        return call

    methods = {
        name: stepping(getattr(base, name), names is _WRITES)
        for names in (_READS, _WRITES)
        for name in names.split()
        if hasattr(base, name)
    }
    return type(base.__name__, (base,), methods)


_CONTAINERS = {base: _watched(base) for base in (dict, list, set)}


def _contain(container):
    return _CONTAINERS[type(container)](container)


def _convert(kind, source):
    if type(source) in _CONTAINERS.values():  # one step, though CPython calls several methods
        scheduler.step(source, None, False)
        base = type(source).__base__
        source = dict.items(source) if base is kind is dict else base.__iter__(source)
    return _CONTAINERS[kind](source)


def _touch(obj, name, writes):
    if not isinstance(obj, threading.local):
        scheduler.step(obj, name, writes)
    return obj


def _dereference(callee):
    if isinstance(callee, weakref.ref):
        scheduler.step(scheduler.HEAP, None, False)
    return callee


def _call(hook, *args):
    return ast.Call(ast.Name(hook.__name__ + "_", ast.Load()), list(args), [])


def _variable_attributes():
    names = set()

    def visit(node):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            names.add(node.attr)
        if getattr(node, "name", None) not in ("__init__", "__new__"):
            for child in ast.iter_child_nodes(node):
                visit(child)

    here = Path(__file__).parent
    core = [
        path for part in ("gate", "core", "kinds") for path in ROOT.glob(f"lifeguard/_{part}/*.py")
    ]
    for path in [*core, here / "ledger.py", here / "races.py"]:
        visit(ast.parse(path.read_text()))
    return names


class _Watcher(ast.NodeTransformer):
    def __init__(self):
        self._variable = _variable_attributes()
        for hook in (_contain, _convert, _touch, _dereference):
            setattr(builtins, hook.__name__ + "_", hook)

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if node.attr in self._variable:
            writes = ast.Constant(not isinstance(node.ctx, ast.Load))
            node.value = _call(_touch, node.value, ast.Constant(node.attr), writes)
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if isinstance(node.func, ast.Name):
            if node.func.id in ("dict", "list", "set"):
                is_copy = len(node.args) == 1 and not node.keywords
                return _call(_convert, node.func, *node.args) if is_copy else _call(_contain, node)
            if not (node.args or node.keywords):
                node.func = _call(_dereference, node.func)
        return node

    def visit_List(self, node):
        self.generic_visit(node)
        is_target = isinstance(getattr(node, "ctx", None), ast.Store)
        return node if is_target else _call(_contain, node)

    visit_Dict = visit_Set = visit_ListComp = visit_DictComp = visit_SetComp = visit_List

    def visit_Assign(self, node):
        # With no backstop, a lost wake-up is a deadlock.
        if getattr(node.targets[0], "id", None) == "LONGEST_SLEEP":
            node.value = ast.Constant(math.inf)
        return self.generic_visit(node)


class _Importer(SourceFileLoader):
    watcher = None

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.startswith(_MODULES) and (spec := PathFinder.find_spec(name, path)):
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def get_code(self, name):
        tree = self.watcher.visit(ast.parse(self.get_source(name), self.path))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


def import_watched():
    """Import the Python twin, and give the scheduler its steps, clock, sleeps and threads."""
    assert "lifeguard" not in sys.modules
    os.environ["LIFEGUARD_PURE"] = "1"
    _Importer.watcher = _Watcher()
    sys.meta_path.insert(0, _Importer)
    from lifeguard._core import background, node, parking

    assert math.isinf(parking.LONGEST_SLEEP)
    stand_ins = {
        id(time): SimpleNamespace(monotonic=scheduler.now, sleep=scheduler.pause),
        id(queue.SimpleQueue): scheduler.Bell,
        id(background.spawn): scheduler.spawn,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("lifeguard._core."):
            found = {key: stand_ins.get(id(value)) for key, value in vars(module).items()}
            vars(module).update({key: value for key, value in found.items() if value is not None})
    node.Node.__hash__ = (0).__hash__  # a set's order must not depend on addresses
