"""Making a step of each transition, and of each access to shared memory outside one.

The real source is compiled with three additions, none of which changes what it does:

- `x.a` becomes `touch(x, "a").a`, unless no code sets an attribute `a` after `__init__`.
- Each list, dict, set and deque that it makes is of a subclass whose methods take a step first.
- Calling a weak reference takes a step.

So a thread can be preempted between any two such accesses, also within a line, as it can on a
free-threaded interpreter. One operation on a container is atomic, as it is there. Within a
transition nothing is preempted, and the accesses only tell the explorer what conflicts with it.

It does not see a `getattr` or `attrgetter` outside the gate, nor a list that a slice or a built-in
made.
"""

import _thread
import ast
import builtins
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace

from tests.children import ROOT

from . import scheduler
from .patching import never_look_again, replace

_FILES = [
    path
    for pattern in (
        "lifeguard/_binding/pool.py",
        "lifeguard/_calls/*.py",
        "lifeguard/_core/*.py",
        "lifeguard/_gate/twin/*.py",
        "lifeguard/_platform/interrupts.py",
        "lifeguard/_platform/lanes.py",
        "lifeguard/_platform/threads.py",
        "lifeguard/_platform/timer.py",
        "lifeguard/_platform/waiter.py",
        "lifeguard/_serving/**/*.py",
        "tests/proof/ledger.py",
        "tests/proof/races/*.py",
    )
    for path in ROOT.resolve().glob(pattern)
    if path.name != "transition.py"
]

_READS = "__contains__ __getitem__ __iter__ __len__ __reversed__ get index items keys values"
_WRITES = (
    "__delitem__ __iadd__ __ior__ __setitem__ add append clear discard extend insert pop popitem "
    "popleft remove reverse setdefault sort update"
)


def _stepping(method, writes):
    def call(self, *args, **kwargs):
        scheduler.step(self, None, writes)
        return method(self, *args, **kwargs)

    return call


def _watched(base):
    methods = {
        name: _stepping(getattr(base, name), names is _WRITES)
        for names in (_READS, _WRITES)
        for name in names.split()
        if hasattr(base, name)
    }
    if base is list:
        methods["__mul__"] = lambda self, times: _contain(list.__mul__(self, times))
    methods["copy"] = lambda self: _convert(base, self)
    return type(base.__name__, (base,), methods)


_CONTAINERS = {base: _watched(base) for base in (deque, dict, list, set)}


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


def _shared(obj):
    """The C gate makes plain dictionaries, whose first entry threads race to set."""
    if type(obj) is not dict:
        return obj

    def setdefault(key, default):
        scheduler.step(obj, None, True)
        return obj.setdefault(key, default[:] if isinstance(default, list) else default)

    return SimpleNamespace(setdefault=setdefault)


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

    for path in _FILES:
        visit(ast.parse(path.read_text()))
    return names


class _Watcher(ast.NodeTransformer):
    def __init__(self):
        self._variable = _variable_attributes()
        for hook in (_contain, _convert, _touch, _dereference, _shared):
            setattr(builtins, hook.__name__ + "_", hook)

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if node.attr == "setdefault":
            node.value = _call(_shared, node.value)
        elif node.attr in self._variable:
            writes = ast.Constant(not isinstance(node.ctx, ast.Load))
            node.value = _call(_touch, node.value, ast.Constant(node.attr), writes)
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", None) == "fromkeys":
            return _call(_contain, node)
        if isinstance(node.func, ast.Name):
            if node.func.id in ("deque", "dict", "list", "set"):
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


class _Importer(SourceFileLoader):
    watcher = None

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and os.path.realpath(spec.origin) in map(str, _FILES):
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def get_code(self, name):
        return compile_source(self.get_source(name), self.path)


def compile_source(source, path):
    """Compile it with the additions, if this process has imported lifeguard that way."""
    tree = ast.parse(source, path)
    if _Importer.watcher is not None:
        tree = ast.fix_missing_locations(_Importer.watcher.visit(tree))
    return compile(tree, path, "exec")


class _OrderedRef(weakref.ref):
    __hash__ = (0).__hash__


def _ignore(*_):
    pass


def import_watched():
    """Import lifeguard, and give the scheduler its steps, clock, sleeps and threads."""
    assert "lifeguard" not in sys.modules
    _Importer.watcher = _Watcher()
    sys.meta_path.insert(0, _Importer)
    import lifeguard
    from lifeguard._calls import request
    from lifeguard._core import deadlock, node, wait
    from lifeguard._platform import os_threads, stdlib, threads
    from lifeguard._serving.cache import entry, table

    never_look_again()
    replace(time.monotonic, scheduler.now)
    replace(time.sleep, scheduler.pause)
    replace(queue.SimpleQueue, scheduler.Queue)
    replace(stdlib.RLock, scheduler.RLock)
    stdlib.RLock = _thread.RLock  # the twin's mutex
    replace(threads.task_numbers, {})  # each thread has its own entry
    threads.start_new_thread = scheduler.spawn
    threads.threads_are_greenlets = lambda: True  # so that it starts bare threads only
    os_threads.current = lambda: None  # the scheduler's threads outlast their work
    table.reentrant_mutex = lambda: (lock := scheduler.RLock(), lock.is_held_here)
    table.timer = SimpleNamespace(watch=_ignore, forget=_ignore)  # nor does a cache look again

    # A set's order must not depend on addresses.
    for kind in (node.Node, deadlock.Sleep, wait.Wait, entry.Entry):
        kind.__hash__ = (0).__hash__
    request.ref = _OrderedRef

    if lifeguard.ACCELERATED:
        from . import c_gate

        c_gate.watch(_contain)
    else:
        _watch_twin()
    _watch_futures()


def _watch_futures():
    """Each method changes a future's state under its lock, and calls back outside that."""
    for name in ("add_done_callback", "cancel", "done", "set_exception", "set_result"):
        setattr(Future, name, _stepping(getattr(Future, name), name != "done"))
    Future.set_running_or_notify_cancel = _stepping(Future.set_running_or_notify_cancel, True)


def _watch_twin():
    from lifeguard._gate.twin import transition

    class Process(transition._Process):
        """Each race runs in a forked child, which makes a new one."""

        def __init__(self, generation):
            super().__init__(generation)
            self.mutex, self.leases = scheduler.GateMutex(self.mutex), _contain({})

    transition._Process = Process
