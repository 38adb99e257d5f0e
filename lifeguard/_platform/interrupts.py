"""Holding an interrupt until a step is over, and raising it then.

Ctrl-C, or any signal handler that raises, can land between any two lines of the main thread, even
on the first line of a `finally` block, which then never runs. Three ways to keep it out fail:

- Masking the signal only sends it to another thread, and Python still runs the handler here.
- Swapping the handler costs system calls, and misses the handlers of other signals.
- Installing a handler of our own makes asyncio and Trio leave theirs out.

So the interrupt is let in, and the step is written so that it can be run again: each of its changes
is one operation, made in an order that loses nothing if it stops in between. The functions here
catch the exception, run the step again, and raise afterwards. They cannot tell an interrupt from
the step's own error, so a step is tried at most twice. A second interrupt in the same step can
therefore leave work for a later close or the exit, which is also how a user gets out of a hang.

An interrupt can also land before one of these functions has begun, and then nothing is done. Where
a step must follow an earlier one, give both to `always`. Where nothing comes before it, as when a
handle is dropped, the C gate makes the first call.

Python 3.13 and 3.14 leave a loop's conditional jump back out of the `try` or `with` around it, so
an interrupt there skips the handler. Such a loop becomes `while True`, or goes in a function of its
own. tests/test_layout.py reads the bytecode to find them.

A RecursionError would strike the second try too, so work that needs one makes sure of its stack
before it begins.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def whole(step: Callable[[], T]) -> T:
    """Call `step`. If it is cut short, call it again and then raise."""
    return or_else(step, step)


def or_else(body: Callable[[], T], repair: Callable[[], object]) -> T:
    """Call `body`. If it is cut short, at any point, call `repair` and then raise."""
    try:
        return body()
    except BaseException:
        repair()
        raise


def always(body: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like try/finally, but an interrupt cannot skip `cleanup`, which may run twice."""
    try:
        try:
            return body()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


def work_off(items: list[T], step: Callable[[T], object]) -> None:
    """Call `step` on each item, last first, and remove it. A step may append more.

    An exception stops no other item. The first is raised when the list is empty.
    """
    held: list[BaseException] = []
    strikes: dict[int, list[object]] = {}  # by id; the item is in the list, so the id stays its own
    item = None
    while items:
        try:
            while True:  # with no call, which might find no stack, and no conditional jump back
                if not items:
                    break
                at = len(items) - 1
                item = items[at]
                if not strikes or len(strikes.get(id(item), ())) < 2:
                    step(item)
                del items[at]
            break
        except BaseException as error:
            held.append(error)
            strikes.setdefault(id(item), []).append(item)
    if held:
        del held[1:]
        raise held.pop()  # from no variable, or its traceback would keep it in a cycle


def require_stack(frames: int = 60) -> None:
    """Raise RecursionError now, and not halfway through."""
    if frames:
        require_stack(frames - 1)
