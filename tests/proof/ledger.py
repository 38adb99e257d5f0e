"""Stand-ins for native resources, which record each misuse in place of crashing.

Nothing here raises inside a destructor or a hook, where lifeguard would catch it. Every change is
one list operation, so real threads can share a ledger.
"""

import logging

import lifeguard


class Resource:
    def __init__(self, ledger, name, depends_on, lock):
        self.ledger = ledger
        self.name = name
        self.depends_on = depends_on
        self.library = ledger.libraries.setdefault(lock, []) if lock else None
        self.places = lock and lock._places
        self.calls = []
        self.frees = []
        self.is_optional = False  # whether it may be leaked

    def destroy(self, *status):
        self.ledger.require(not self.frees, f"{self.name} was destroyed twice")
        self.frees.append(None)
        self.ledger.require(not self.calls, f"{self.name} was destroyed during a call")
        self.ledger.events.append(self.name)
        self._in_library(self._require_dependencies, status)

    def call(self, during=bool):
        self._in_library(self._use, "a call", during)

    def interrupt(self):
        """A cancel hook."""
        self._use("a cancel hook", bool)

    def _require_dependencies(self, status):
        for other in [*self.depends_on, *status]:
            self.ledger.require(not other.frees, f"{other.name} went before {self.name}")

    def _use(self, by, during):
        self.calls.append(None)
        try:
            for each in [self, *self.depends_on]:
                self.ledger.require(not each.frees, f"{by} used {each.name}, which is destroyed")
            during()
        finally:
            self.calls.pop()

    def _in_library(self, function, *args):
        if self.library is None:
            return function(*args)
        self.library.append(None)
        try:
            has_place = len(self.library) <= self.places
            self.ledger.require(has_place, f"{self.name} was used without its lock")
            function(*args)
        finally:
            self.library.pop()


class Ledger:
    def __init__(self):
        self.resources = {}
        self.libraries = {}  # for each Lock or Limit, an item for each use under it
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
