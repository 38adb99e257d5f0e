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
        "the C API's ReleaseSession, on the CPU, as the stock Python class has no close",
    ),
    Hazard("exit", "exit during a run", "a stock session on a daemon thread"),
    Hazard("fork", "fork, then exit", "a stock session with 4 threads"),
    Hazard(
        "unload",
        "unload with a live thread pool",
        "unloading after a run of the built-in model, which may crash, hang or leave it mapped",
    ),
    Hazard(
        "status",
        "status freed before a finalizer",
        "TensorFlow's TF_DeleteSession with a shared status",
    ),
    Hazard("crash", "a kernel that crashes", "a stock session divides the least int64 by -1"),
    Hazard("stuck", "a call that cannot be stopped", "a stock session in one very long kernel"),
)
