"""Files and folders that were made in the system's temporary folder, and left there.

What is deeper down belongs to the folder that it is in, as with pytest's `tmp_path`. Other
processes use the temporary folder too, so it is not listed: only what Python code makes is seen.
"""

import functools
import os
import sys
import warnings

from . import births, databases, proc
from .births import Birth
from .dropped import Droppable
from .kind import Thing
from .options import Options

_folders = {"/tmp", "/var/tmp"}
_made: dict[str, Birth] = {}  # by path
_unjudged: dict[str, Birth] = {}  # those of them that are worth a look


class Temp(Droppable[tuple[str, Birth]]):
    name = "temp"
    when_dropped = "removed only by the collector"

    def __init__(self, options: Options) -> None:
        # `tempfile.gettempdir()` would fix its answer before the code under audit has asked.
        folders = [os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")]
        folders.append(getattr(sys.modules.get("tempfile"), "tempdir", None))
        _folders.update(os.path.abspath(os.fsdecode(each)) for each in folders if each)
        _install()
        super().__init__(options)

    def present(self) -> set[tuple[str, Birth]]:
        for path, birth in list(_unjudged.items()):
            if not proc.exists(path):
                _made.pop(path, None)
            if path not in _made or all(account.judged for account in birth.origin.accounts):
                _unjudged.pop(path, None)
        return set(_unjudged.items())

    def describe(self, key: tuple[str, Birth], since: int) -> Thing | None:
        path, birth = key
        return Thing(key, path, birth, token=os.path.basename(path))

    def token_of(self, value: object) -> object:
        """A name is random enough, and it is all that a `Path` need hold."""
        return os.path.basename(value) if type(value) is str and len(value) < 4096 else None

    def is_present(self, thing: Thing) -> bool:
        return proc.exists(thing.name)

    def identify(self, warning: warnings.WarningMessage) -> tuple[str, Birth] | None:
        text = str(warning.message)
        return next((each for each in list(_made.items()) if repr(each[0]) in text), None)


@functools.cache
def _install() -> None:
    births.on_event("os.mkdir", lambda path, *details: _making(path))
    births.on_event("open", _opening)
    births.on_event("os.link", lambda source, path, *details: _making(path))
    births.on_event("os.symlink", lambda source, path, *details: _making(path))
    births.on_event("os.rename", _renaming)
    births.on_event("socket.bind", lambda socket, address: _making(address))
    births.on_event("sqlite3.connect", lambda database: _making(databases.path_of(database)))


def _opening(path: object, mode: object, flags: int) -> None:
    if flags & os.O_CREAT:
        _making(path)


def _renaming(source: object, target: object, *details: object) -> None:
    """What was in the temporary folder already still belongs to whoever put it there."""
    old_path = _in_temp(source)
    if old_path is None:
        _making(target)
    elif (birth := _made.get(old_path)) is not None:
        _making(target, birth)


def _making(given: object, birth: Birth | None = None) -> None:
    path = _in_temp(given)
    if path is not None and not proc.exists(path):
        _made[path] = _unjudged[path] = birth or births.note()


def _in_temp(given: object) -> str | None:
    """The path, if it is directly in a temporary folder."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = os.path.normpath(os.fsdecode(given))
    return path if os.path.dirname(path) in _folders else None
