"""Running a script or module in this process as `python` would, right through to its atexit hooks.

`runpy.run_path` will not do: it puts `__main__` and `sys.argv[0]` back when the script's last line
has run, though its threads and hooks still need them.
"""

import builtins
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from .._platform.stdlib import is_missing_main, join_threads, run_atexit_hooks, run_module_as_main


class CannotRun(Exception):
    """The command line is wrong, and the program has not started."""


class Program:
    def __init__(self, command: list[str], is_module: bool) -> None:
        if not command:
            raise CannotRun("run needs a script, or -m and a module")
        self._target, *self._args = command
        self._is_module = is_module
        self._path = os.path.abspath(self._target)
        self._source: bytes | None = None  # stays None for a module, a folder or a zip file
        self._launcher = sys.modules["__main__"]  # its frames are still running
        if not is_module and not (self._target and pkgutil.get_importer(self._path)):
            try:
                with open(self._target, "rb") as file:
                    self._source = file.read()
            except OSError as error:
                raise CannotRun(f"cannot open {self._target!r}: {error.strerror}") from None

    def set_up(self) -> None:
        """Give the process the program's `sys.path`, so that its modules can be imported."""
        if not sys.flags.safe_path:
            del sys.path[0]  # the launcher's
        if self._source is None and not self._is_module:
            sys.path.insert(0, self._path)
        elif not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self._path))
            sys.path.insert(0, os.getcwd() if self._is_module else folder)

    def run(self) -> int:
        """Run the program, its non-daemon threads and all atexit hooks. Returns its exit status."""
        is_interrupted = False
        try:
            self._run_main()
            status = 0
        except SystemExit as request:
            if is_missing_main(missing := request.__context__):
                raise CannotRun(str(missing)) from None
            status = _status(request.code)
        except BaseException as error:
            is_interrupted = isinstance(error, KeyboardInterrupt)
            status = _show(error)
        try:
            join_threads()
        except BaseException as error:  # Ctrl-C ends the wait, and the exit goes on
            _show(error)
        run_atexit_hooks()
        if is_interrupted:  # the interpreter then dies by SIGINT, so that a shell stops too
            sys.excepthook = lambda *already_shown: None
            raise KeyboardInterrupt
        return status

    def _run_main(self) -> None:
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        sys.argv = ["-m" if self._is_module else self._target, *self._args]
        if self._is_module:
            run_module_as_main(self._target)
        elif self._source is None:
            run_module_as_main("__main__", alter_argv=False)
        else:
            is_compiled = self._path.endswith(".pyc")
            loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)(
                "__main__", self._path
            )
            vars(main).update(__file__=self._path, __cached__=None, __loader__=loader)
            code = (
                loader.get_code("__main__")
                if is_compiled
                else compile(self._source, self._path, "exec", dont_inherit=True)
            )
            assert code is not None
            exec(code, vars(main))


def _status(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1


def _show(error: BaseException) -> int:
    """Print an uncaught exception without this module's frames, and return the exit status."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    except SystemExit as request:
        return _status(request.code)
    except BaseException as failure:
        sys.__excepthook__(type(failure), failure, failure.__traceback__)
    return 1
