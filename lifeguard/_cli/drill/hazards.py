"""The rows of the table. Each is a module in `scenarios`, with `unguarded` and `guarded`."""

from typing import NamedTuple


class Hazard(NamedTuple):
    name: str
    title: str
    unguarded: str  # what that side does, so that the reader can judge the comparison


HAZARDS = (
    Hazard(
        "close",
        "close during a run, then reload",
        "calls the C API's ReleaseSession, on the CPU, since the stock Python class has no close",
    ),
    Hazard("exit", "exit during a run", "runs the stock session on a daemon thread"),
    Hazard("fork", "fork, then exit", "forks with a stock session of 4 threads"),
    Hazard(
        "unload",
        "unload with a live thread pool",
        "calls dlclose after a run of the built-in model, and glibc may then keep the library "
        "instead of crashing",
    ),
    Hazard(
        "status",
        "status freed before a finalizer",
        "gives TensorFlow's TF_DeleteSession a shared status",
    ),
)
