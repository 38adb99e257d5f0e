import psutil

from lifeguard._isolation.stand_in import pool_of
from tests.waiting import until


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def until_in_line(stand_in, calls):
    until(lambda: len(pool_of(stand_in).line.waiting) == calls)
