"""The library is unloaded after a run, while its pool's threads are still there.

This is about the library and not the model, so it always uses the built-in one, on the CPU.
"""

import time
from pathlib import Path

from lifeguard._platform.mappings import unload
from lifeguard.ort import Runtime
from lifeguard.ort._runtime.api import bundled_library

from .. import system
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
    unload(runtime.library._handle)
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
    try:
        library = bundled_library().resolve()
    except FileNotFoundError:
        stage.end("skipped", "this onnxruntime has no shared library")
    if system.is_mapped(library):
        stage.end("skipped", "this onnxruntime keeps its shared library loaded")
    return library, system.threads()


def _check(stage: Stage, library: Path, threads: set[str]) -> None:
    if system.is_mapped(library):
        stage.end("leaked", "the library is still mapped")
    # A thread of lifeguard's own lingers for a moment, in case there is more work.
    limit = time.monotonic() + stage.plan.patience / 2
    while system.threads() - threads:
        if time.monotonic() > limit:
            stage.end("leaked", "its threads are still running")
        time.sleep(0.01)
