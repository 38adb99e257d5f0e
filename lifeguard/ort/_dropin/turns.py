"""Noticing threads that overwrite what each other have put in one IOBinding.

A lock makes each call safe, but a request is several calls:

    thread A    bind x                  run, and get B's result
    thread B              bind x

The same order is right when one request is handed from thread to thread, so it is not refused for
itself. It is refused once two threads have been seen inside the binding at the same moment, which a
program that takes turns never does, and wherever the call could only have failed.
"""

from threading import get_ident

from lifeguard import BusyError


class Turns:
    """Its methods are called under the binding's lock."""

    def __init__(self, name: str) -> None:
        self.overlapped = False
        self._name = name
        self._bound: dict[int, set[object]] = {}  # for each thread, the places that it has bound
        self._latest: dict[object, int] = {}  # for each place, the thread that bound it last
        self._outputs_of: int | None = None  # the thread that last computed or reset the outputs

    @property
    def shared(self) -> bool:
        return len(self._bound) > 1

    def note_binding(self, place: object) -> None:
        self._bound.setdefault(get_ident(), set()).add(place)
        self._latest[place] = get_ident()

    def note_outputs(self) -> None:
        if get_ident() in self._bound:  # one that binds nothing only runs for another thread
            self._outputs_of = get_ident()

    def lost_bindings(self) -> bool:
        me = get_ident()
        return any(self._latest[place] != me for place in self._bound.get(me, ()))

    def lost_outputs(self) -> bool:
        return get_ident() in self._bound and self._outputs_of not in (None, get_ident())

    def refusal(self) -> BusyError:
        return BusyError(
            f"another thread has used {self._name!r} in the middle of this one's request. Make a "
            "binding for each thread, or hold a lock from the first bind to the last read."
        )
