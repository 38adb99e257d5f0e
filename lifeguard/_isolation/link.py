"""Messages between an owner and one worker.

The two take turns. The owner writes a request into shared memory and rings a bell. The worker
writes its answer in the same place, and rings another. So no message is ever half sent, no send
blocks, and an answer cannot be taken for that of another request. Ringing and seeing a ring are
system calls, which order the memory too.

Wherever Ctrl-C strikes the owner, the link still knows whose turn it is: the worker's, if there is
a receipt for the request's ring, and the answer's bell is silent.
"""

import mmap
import pickle
from math import inf
from struct import Struct
from typing import Any

from .system import Bell, Memory, Watch
from .values import Packed


class Ask:
    """What a request is. Plain numbers, as an enum is slow to read."""

    LOAD = 0  # the factory
    CALL = 1  # (name, args, kwargs)
    AWAIT = 2  # the same, and await the result
    READ = 3  # (name, (), {}), of an attribute
    RESUME = 4  # ("send", "throw" or "close", args), of the result that is open
    END = 5  # the caller has gone: close what is open, and answer once nothing is running
    CLOSE = 6


class Told:
    """What an answer is."""

    RETURNED = 0
    RAISED = 1
    METHOD = 2  # the attribute is one, of this kind
    # After these three the call is *open*, and only RESUME or END may follow.
    STREAM = 3
    AWAITABLE = 4
    YIELDED = 5


NOTHING: Packed = [pickle.dumps(None)], []

# The memory begins with the stop flag, the worker's pid, and a message's header. Then come the
# pickle, and each buffer after its size.
_NUMBER, _HEADER = Struct("q"), Struct("4q")
_STOP, _PID, _HEADER_AT, _BODY = 0, 8, 16, 48

# Fresh pages cost five times as much as copying, so this many bytes are kept between messages.
KEPT = 32 << 20


class Link:
    def __init__(self, numbers: list[list[int]] | None = None) -> None:
        self._parts: list[Any] = []
        self._view = memoryview(b"")
        try:
            for at, kind in enumerate([Memory, Bell, Bell, Bell]):
                self._parts.append(kind(None if numbers is None else numbers[at]))
            self._memory, self._request, self.answer, self._stop = self._parts
            self._view = self._memory.map(mmap.ALLOCATIONGRANULARITY)
        except BaseException:
            self.close()
            raise
        self._requests, self._answers = Watch(self._request.watched), Watch(self.answer.watched)
        self._is_swollen = False

    @property
    def numbers(self) -> list[list[int]]:
        return [part.numbers for part in self._parts]

    def close(self) -> None:
        self._view = memoryview(b"")
        for part in self._parts:
            part.close()

    def load(self) -> tuple[int, Any]:
        """The message's kind and value. Each buffer is copied, so that it is the reader's own."""
        kind, at, count, size = _HEADER.unpack_from(self._view, _HEADER_AT)
        view = self._view if size <= len(self._view) else self._grow(size)
        if size > KEPT:
            self._is_swollen = True
        buffers, end = [], at
        for _ in range(count):
            start = at + _NUMBER.size
            at = start + _NUMBER.unpack_from(view, at)[0]
            buffers.append(bytearray(view[start:at]))
        return kind, pickle.loads(view[_BODY:end], buffers=buffers)

    def _write(self, kind: int, packed: Packed) -> None:
        pieces, buffers = packed[0][:], packed[1]
        size = end = _BODY + sum(map(len, pieces))
        for buffer in buffers:
            raw = buffer.raw()
            pieces += _NUMBER.pack(len(raw)), raw
            size += _NUMBER.size + len(raw)
        view = self._view if size <= len(self._view) else self._grow(size)
        if size > KEPT:
            self._is_swollen = True
        _HEADER.pack_into(view, _HEADER_AT, kind, end, len(buffers), size)
        at = _BODY
        for piece in pieces:
            start, at = at, at + len(piece)
            view[start:at] = piece

    def _grow(self, size: int) -> memoryview:
        """With room to spare, as each new mapping has to fault its pages in again."""
        view: memoryview = self._memory.map(size + size // 4)
        self._view = view
        return view


class OwnersEnd(Link):
    """For whoever has the worker, but for `pid`."""

    def __init__(self) -> None:
        super().__init__()
        self._receipts: list[int] = []
        self.sent = 0

    def send(self, kind: int, packed: Packed) -> None:
        self._receipts.clear()
        self.answer.clear()
        self._write(kind, packed)
        self.sent += 1
        self._request.ring(self._receipts)

    def is_idle(self) -> bool:
        return not self._receipts or bool(self._answers.wait(0))

    def was_received(self) -> bool:
        """Whether a worker that is dead had taken the last request."""
        return bool(self._receipts) and not self._requests.wait(0)

    def ask_to_stop(self, is_asked: bool) -> None:
        self._view[_STOP] = is_asked
        if is_asked:
            self._stop.ring([])

    def trim(self) -> None:
        """After an answer has been read, give back what a very large message took."""
        if self._is_swollen:
            self._memory.discard(KEPT)
            self._is_swollen = False

    @property
    def pid(self) -> int:
        """0 while there is no worker, or it has yet to say."""
        view = self._view
        return _NUMBER.unpack_from(view, _PID)[0] if view else 0

    def reset(self) -> None:
        """For the next worker."""
        self._receipts.clear()
        self._view[:_BODY] = bytes(_BODY)
        for bell in self._request, self.answer, self._stop:
            bell.clear()
        self._memory.discard(KEPT)

    def forget_pid(self) -> None:
        _NUMBER.pack_into(self._view, _PID, 0)


class WorkersEnd(Link):
    def announce(self, pid: int) -> None:
        _NUMBER.pack_into(self._view, _PID, pid)

    def receive(self) -> int:
        """Wait for a request, and return its kind."""
        while not self._requests.wait(inf):
            pass
        self._request.clear()
        kind: int = _NUMBER.unpack_from(self._view, _HEADER_AT)[0]
        return kind

    def reply(self, kind: int, packed: Packed) -> None:
        self._write(kind, packed)
        self.answer.ring([])

    def wait_for_stop(self) -> None:
        Watch(self._stop.watched).wait(inf)
        self._stop.clear()

    @property
    def is_asked_to_stop(self) -> bool:
        return bool(self._view[_STOP])
