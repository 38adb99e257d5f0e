"""The library is unloaded after a run, while its pool's threads are still there.

This is about the library and not the model, so it always uses the built-in one, on the CPU.
"""

import _ctypes
import os
import sys
from pathlib import Path

from lifeguard.ort import Runtime
from lifeguard.ort._runtime.api import bundled_library

from ..bare import BareRuntime, BareSession
from ..feed import make_up
from ..plan import BUILTIN_MODEL
from ..stage import Stage

_THREADS = 4


def unguarded(stage: Stage) -> None:
    library, threads = _prepare(stage)
    runtime = BareRuntime(_THREADS)
    session = BareSession(runtime, BUILTIN_MODEL)
    session.run(make_up(session.inputs, {})[0])
    session.release()
    stage.arm()
    _ctypes.dlclose(runtime.library._handle)
    _check(stage, library, threads)


def guarded(stage: Stage) -> None:
    library, threads = _prepare(stage)
    runtime = Runtime(threads=_THREADS, unload=True)
    session = runtime.session(BUILTIN_MODEL)
    session.run(None, make_up(session.get_inputs(), {})[0])
    stage.arm()
    runtime.close()
    _check(stage, library, threads)


def _prepare(stage: Stage) -> tuple[Path, set[str]]:
    if sys.platform != "linux":
        stage.end("skipped", "needs Linux")
    try:
        library = bundled_library().resolve()
    except FileNotFoundError:
        stage.end("skipped", "this onnxruntime has no shared library")
    if _is_mapped(library):
        stage.end("skipped", "this onnxruntime keeps its shared library loaded")
    return library, _threads()


def _check(stage: Stage, library: Path, threads: set[str]) -> None:
    if _is_mapped(library):
        stage.end("leaked", "the library is still mapped")
    if _threads() - threads:
        stage.end("leaked", "its threads are still running")


def _is_mapped(library: Path) -> bool:
    return bytes(library) in Path("/proc/self/maps").read_bytes()


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))
