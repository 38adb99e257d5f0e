"""Named shared memory and semaphores that were not unlinked.

Linux keeps them in /dev/shm, along with those of every other process. One is this process's if
multiprocessing made it here, or if it is mapped here.
"""

import functools
from typing import Any

from ..._platform.stdlib import SHM_OPEN, semaphore_name
from . import births, maps, proc
from .births import Birth
from .kind import Census, Thing, not_here
from .options import Options

FOLDER = "/dev/shm"
_SEMAPHORE = "sem."
_made: dict[str, Birth] = {}  # by the name in the folder


class Ipc(Census[tuple[str, Birth | None]]):
    name = "ipc"

    def __init__(self, options: Options) -> None:
        if not proc.exists("/proc/self/maps"):
            raise not_here(self.name)
        _install()
        self._mapped: set[int] | None = None  # inodes, read once in a look that needs them
        super().__init__(options)

    def present(self) -> set[tuple[str, Birth | None]]:
        self._mapped = None
        made = list(_made)
        names = set(proc.system.listdir(FOLDER)) if proc.exists(FOLDER) else set()
        for name in made:
            if name not in names:
                _made.pop(name, None)
        return {(name, _made.get(name)) for name in names}  # a look may come before the note

    def describe(self, key: tuple[str, Birth | None], since: int) -> Thing | None:
        file, birth = key
        try:
            status = proc.system.stat(f"{FOLDER}/{file}")
        except OSError:
            return None
        if birth is None and status.st_ino not in self._mapped_inodes():
            return None
        name, is_semaphore = "/" + file.removeprefix(_SEMAPHORE), file.startswith(_SEMAPHORE)
        what = "a semaphore" if is_semaphore else f"{status.st_size:,} bytes of memory"
        return Thing(key, name, birth, f"{what}, not unlinked", name, is_for_waking=is_semaphore)

    def _mapped_inodes(self) -> set[int]:
        if self._mapped is None:
            self._mapped = {each.inode for each in maps.mappings() if each.path.startswith(FOLDER)}
        return self._mapped

    def token_of(self, value: object) -> object:
        return value if type(value) is str else semaphore_name(value)


@functools.cache
def _install() -> None:
    def around_shm_open(shm_open: Any) -> Any:
        def wrapper(path: str, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            name = str(path).lstrip("/")
            is_new = births.recording and not proc.exists(f"{FOLDER}/{name}")
            fd = shm_open(path, *args, **kwargs)
            if is_new:
                _made[name] = births.note()
            return fd

        return wrapper

    def made_lock(lock: Any) -> None:
        for name in filter(None, map(semaphore_name, vars(lock).values())):
            _made[_SEMAPHORE + name.lstrip("/")] = births.note()

    births.wrap(*SHM_OPEN, around_shm_open)
    births.after_call("multiprocessing.synchronize", "SemLock.__init__", made_lock)
