"""The soak's object. It can kill its own process at each stage of a call, and imports little."""

import os
import time


def die(*_):
    os.kill(os.getpid(), 9)


class DiesWhenLoaded:
    def __reduce__(self):
        return die, ()


class DiesWhenSent:
    __reduce__ = die


class Victim:
    def __init__(self, ledger):
        self._ledger = os.open(ledger, os.O_WRONLY | os.O_APPEND)
        self._dies_in_close = True

    def run(self, serial, payload, fate=None):
        os.write(self._ledger, b"%d\n" % serial)
        self._dies_in_close = serial % 2
        if fate == "run":
            die()
        time.sleep(1000 if fate == "stuck" else serial % 3 / 1000)
        return serial, DiesWhenSent() if fate == "answer" else payload

    def stream(self, serial, payload, fate=None):
        yield self.run(serial, payload)
        if fate == "stream":
            die()
        yield serial, payload

    def close(self):
        if self._dies_in_close:
            die()
