"""An adapter for each kind of thing that can be closed."""

import threading
import weakref

import psutil

import lifeguard


class Resource:
    def __init__(self, name, destroyed):
        self.name, self._destroyed, self._is_freed = name, destroyed, False
        self._calls = []

    def use(self):
        assert not self._is_freed

    def perform(self, call):
        self._calls.append(call)
        call.pause()
        self.use()

    def interrupt(self):
        for call in self._calls:
            call.stop()

    def close(self):
        self._is_freed = True
        self._destroyed(self.name)


def new_handle(name, destroyed, **options):
    return lifeguard.Handle(Resource(name, destroyed), Resource.close, name=name, **options)


class Kind:
    """`Kind(owner, destroyed)` makes `subject`, which is what gets closed or dropped.

    It calls `destroyed(name)` from each of its `destructors`. Nothing but `subject` may keep the
    subject alive.
    """

    destructors = ("resource",)
    accepts_work_for_good = False  # so that even the plain exit lets that work finish

    def call(self, call):
        """Make one call, which has to `call.pause()`, and to `call.stop()` if it is cancelled."""
        with self.lease(call.stop) as value:
            call.pause()
            if not call.is_stopped:
                self.use(value)

    def queue(self, work):
        """Queue a call that does `work.begin()`, held back by `work`. Returns its Future."""
        use = self.use
        return lifeguard.submit(
            self.target(),
            lambda value: (work.begin(), use(value)),
            cancel=id,  # with none it could not be stopped, and the exit would run it
            executor=work.executor,
        )

    def target(self):
        return self.subject

    def lease(self, on_cancel):
        return self.target().lease(on_cancel=on_cancel)

    @staticmethod
    def use(value):
        value.use()


class Handle(Kind):
    def __init__(self, owner, destroyed):
        self.subject = new_handle("resource", destroyed, owner=owner)


class Scope(Kind):
    destructors = ("older", "newer")

    def __init__(self, owner, destroyed):
        self.subject = lifeguard.Scope(owner=owner)
        older = new_handle("older", destroyed, owner=self.subject)
        self._child = weakref.ref(new_handle("newer", destroyed, owner=self.subject, needs=[older]))

    def call(self, call):
        if self._child() is None:  # the scope has let go of it
            self.subject.lease()
        super().call(call)

    def target(self):
        return self._child()


class Pipeline(Kind):
    """Its value is a part that it owns, and that each call goes on to lease."""

    destructors = ("whole", "part")

    @staticmethod
    def build(owner, destroyed):
        return lifeguard.adopt(
            lambda: new_handle("part", destroyed), close=lambda _: destroyed("whole"), owner=owner
        )

    @staticmethod
    def use(part):
        with part.lease() as resource:
            resource.use()


class Slot(Pipeline):
    def __init__(self, owner, destroyed):
        self.subject = lifeguard.Slot(self.build(owner, destroyed))


class Cache(Pipeline):
    destructors = ("part",)

    def __init__(self, owner, destroyed):
        self.subject = lifeguard.Cache(
            lambda _: [new_handle("part", destroyed)], budget=1, owner=owner
        )
        self.subject.lease("key").release()

    def call(self, call):
        with self.subject.lease("key") as parts:
            with parts[0].lease(on_cancel=call.stop):
                call.pause()
            if not call.is_stopped:
                self.use(parts[0])

    def queue(self, work):
        lease, use = self.subject.lease("key"), self.use
        with lease as parts:
            return lifeguard.submit(
                lease, lambda _: (work.begin(), use(parts[0])), cancel=id, executor=work.executor
            )


class ThreadPool(Kind):
    destructors = ("a worker's locals",)
    accepts_work_for_good = True

    def __init__(self, owner, destroyed):
        self.subject = lifeguard.ThreadPool(1, owner=owner)
        self._local = local = threading.local()
        resource = Resource("a worker's locals", destroyed)
        self._alive = weakref.ref(resource, lambda _: destroyed("a worker's locals"))
        self.subject.submit(setattr, local, "resource", resource).result()

    def call(self, call):
        def task():  # a task hears of a cancel as any call does, through a lease
            with self.lease(call.stop):
                call.pause()

        self.subject.submit(task).result()

    def queue(self, work):
        return self.subject.submit(lambda: (work.pause(), work.begin()))


class Session(Kind):
    destructors = ("native session",)

    def __init__(self, owner, destroyed):
        from lifeguard.ort import InferenceSession
        from tests.ort import models, runs

        self.subject = InferenceSession(models.tiny(), runs.with_threads(1), owner=owner)
        self._alive = weakref.ref(self.subject._sess, lambda _: destroyed("native session"))

    def call(self, call):
        def run(session):
            call.pause()
            self.use(session)  # a run that has been cancelled raises

        lifeguard.call(self.subject, run)

    @staticmethod
    def use(session):
        from tests.ort.models import FEED, X

        assert (session.run(None, FEED)[0] == 2 * X).all()


class SelfFreeing(Resource):
    """Dropping a proxy only lets go of its object, so the object has to do the rest."""

    def __del__(self):
        if not self._is_freed:
            self.close()


class Proxy(Kind):
    def __init__(self, owner, destroyed):
        resource = SelfFreeing("resource", destroyed)
        self.subject = lifeguard.proxy(resource, cancel="interrupt", owner=owner)

    def call(self, call):
        self.subject.perform(call)


class Isolated(Kind):
    destructors = ("process",)

    def __init__(self, owner, destroyed):
        self.subject = lifeguard.isolate(dict, owner=owner)

        def report(pid):
            if not psutil.pid_exists(pid):
                destroyed("process")

        # It is destroyed straight after the stand-in, which needs it.
        with lifeguard.Handle(lifeguard.usage(self.subject).pids[0], report) as witness:
            self.subject.handle.need("witness", witness)

    def call(self, call):
        def run(table):
            call.pause()
            self.use(table)  # a call that has been cancelled raises

        lifeguard.call(self.subject, run)

    @staticmethod
    def use(table):
        assert table.get("key", 1) == 1


KINDS = [Handle, Scope, Slot, Cache, ThreadPool, Session, Proxy, Isolated]
