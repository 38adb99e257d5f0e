"""Lease throughput from several threads. Meant for a free-threaded build."""

import statistics
import threading
import time
from collections.abc import Iterator

import lifeguard
from benchmarks.comparison import Row

LEASES = 300_000


def per_second(handles: list[lifeguard.Handle[int]]) -> float:
    def work(handle: lifeguard.Handle[int]) -> None:
        start.wait()
        for _ in range(LEASES):
            with handle.lease():
                pass

    start = threading.Barrier(len(handles) + 1)
    threads = [threading.Thread(target=work, args=[handle]) for handle in handles]
    for thread in threads:
        thread.start()
    began = time.perf_counter()
    start.wait()
    for thread in threads:
        thread.join()
    return LEASES * len(handles) / (time.perf_counter() - began)


def measure() -> Iterator[Row]:
    with lifeguard.Handle(1, None) as handle:
        for count in (1, 2, 4):
            shares = [handle.share(owner=handle) for _ in range(count)]
            for how, handles in [("one handle", [handle] * count), ("a share each", shares)]:
                rate = statistics.median(per_second(handles) for _ in range(7))
                yield Row(f"leases, {how}, threads: {count}", "", rate / 1e6, unit=" M/s")
