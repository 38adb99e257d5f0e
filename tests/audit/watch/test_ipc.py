import os
import subprocess

from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, libc, told
from tests.children import run_clean


def test_shared_memory_and_semaphores_of_multiprocessing():
    code = """
    import multiprocessing
    from multiprocessing.shared_memory import SharedMemory
    from lifeguard.audit import LeakError, no_leaks

    with no_leaks(watch=["all"]):
        memory = SharedMemory(create=True, size=10)
        memory.close(), memory.unlink()
        multiprocessing.get_context("spawn").Lock()
    try:
        with no_leaks(watch=["ipc"]):
            memory = SharedMemory(create=True, size=10)
            memory.close()
            lock = multiprocessing.get_context("spawn").Lock()
    except LeakError as error:
        for leak in error.leaks: print(leak.detail, leak.where.function)
    with no_leaks(watch=["ipc"]):
        SharedMemory(memory.name).close()
    memory.unlink()
    """
    assert run_clean(code) == [
        "10 bytes of memory, not unlinked <module>",
        "a semaphore, not unlinked <module>",
    ]


def test_a_semaphore_of_c_code(later):
    name = f"/lifeguard-test-{os.getpid()}"
    with leaks_of("ipc", "maps") as leaks:
        assert libc.sem_open(name.encode(), os.O_CREAT, 0o600, 1)
        later(libc.sem_unlink, name.encode())
    assert told(leaks) == [(name, None)]


def test_another_processes_is_not_ours(later):
    path = f"/dev/shm/lifeguard-other-{os.getpid()}"
    with no_leaks(watch=["ipc"]):
        subprocess.run(["touch", path], check=True)
        later(os.remove, path)
