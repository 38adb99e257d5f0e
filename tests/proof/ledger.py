"""Stand-ins for native resources, which record each misuse in place of crashing.

Nothing here raises inside a destructor or a hook, where lifeguard would catch it. Every change is
one list operation, so real threads can share a ledger.
"""

import logging
from contextlib import contextmanager

import lifeguard


class Resource:
    def __init__(self, ledger, name, depends_on, lock):
        self.ledger = ledger
        self.name = name
        self.depends_on = depends_on
        self.library = ledger.libraries.setdefault(lock, []) if lock else None
        self.calls = []
        self.frees = []
        self.is_optional = False  # whether it may be leaked

    def destroy(self, *status):
        self.ledger.require(not self.frees, f"{self.name} was destroyed twice")
        self.frees.append(None)
        self.ledger.require(not self.calls, f"{self.name} was destroyed during a call")
        self.ledger.events.append(self.name)
        with self._exclusive():
            for other in [*self.depends_on, *status]:
                self.ledger.require(not other.frees, f"{other.name} went before {self.name}")

    @contextmanager
    def in_call(self):
        with self._exclusive(), self._in_use("a call"):
            yield

    def call(self):
        with self.in_call():
            pass

    def interrupt(self):
        """A cancel hook."""
        with self._in_use("a cancel hook"):
            pass

    @contextmanager
    def _in_use(self, by):
        self.calls.append(None)
        try:
            for each in [self, *self.depends_on]:
                self.ledger.require(not each.frees, f"{by} used {each.name}, which is destroyed")
            yield
        finally:
            self.calls.pop()

    @contextmanager
    def _exclusive(self):
        if self.library is None:
            yield
            return
        self.library.append(self)
        try:
            self.ledger.require(len(self.library) == 1, f"{self.name} was used without its lock")
            yield
        finally:
            self.library.remove(self)


class Ledger:
    def __init__(self):
        self.resources = {}
        self.libraries = {}  # for each Lock, the resources that are in use under it
        self.events = []  # the names of destroyed resources, and what else a race notes
        self.violations = []

    def __getitem__(self, name):
        return self.resources[name]

    def resource(self, name, depends_on=(), lock=None):
        self.resources[name] = Resource(self, name, depends_on, lock)
        return self.resources[name]

    def handle(self, name, *, owner=None, needs=(), **options):
        """A handle on a new resource. Edges to handles that have a resource are checked."""
        edges = [self.resources.get(other.name) for other in (owner, *needs) if other is not None]
        resource = self.resource(name, list(filter(None, edges)), options.get("lock"))
        options.setdefault("warn", False)
        return lifeguard.Handle(
            resource, Resource.destroy, name=name, owner=owner, needs=needs, **options
        )

    def require(self, condition, otherwise):
        if not condition:
            self.violations.append(otherwise)

    def require_destroyed(self, *names):
        for name in names:
            self.require(self[name].frees, f"{name} is not destroyed yet")

    def balance(self):
        """Require that every resource has met its end."""
        for name, resource in self.resources.items():
            self.require(resource.frees or resource.is_optional, f"{name} was never destroyed")
            self.require(len(resource.frees) < 2, f"{name} was destroyed twice")


LOG = []


def record_log():
    """Divert lifeguard's log to `LOG`, for good."""
    handler = logging.NullHandler()
    handler.handle = lambda record: LOG.append(record.getMessage())
    logger = logging.getLogger("lifeguard")
    logger.addHandler(handler)
    logger.propagate = False
