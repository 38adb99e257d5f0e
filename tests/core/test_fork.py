import pytest

from tests.children import run_clean
from tests.core.scripts import script

FORK = """
import warnings
warnings.filterwarnings("ignore", ".*multi-threaded")

def in_child(function):
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        function()
        sys.exit()
    print("child status", os.waitpid(pid, 0)[1], flush=True)
"""


def forking(code):
    return script(FORK) + script(code)


def test_child_destroys_only_what_it_made():
    code = """
        def child():
            for use in (old.lease, old.share, old.detach, lambda: old.keep(1, 1)):
                try:
                    use()
                except lifeguard.ForkedError as error:
                    assert "'old'" in str(error)
                else:
                    print("allowed")
            old.close()
            print(old.forked, old.destroyed, closed.forked, new.append(make("new")))
        old, closed, new = make("old"), make("closed"), []
        closed.close()
        in_child(child)
    """
    assert run_clean(forking(code)) == [
        *["closed", "True False False None", "new", "child status 0", "old"]
    ]


@pytest.mark.parametrize("guarded", [True, False])
def test_inherited_values_are_not_deallocated(guarded):
    code = f"""
        class Native:
            def __del__(self, write=os.write): write(1, b"deallocated\\n")
        held = [lifeguard.Handle(Native(), None) if {guarded} else Native()]
        in_child(held.clear)
        os._exit(0)
    """
    assert run_clean(forking(code)) == ["deallocated"] * (not guarded) + ["child status 0"]


def test_handle_in_another_threads_locals_is_not_destroyed_by_the_fork():
    code = """
        def hold():
            local.handle = make("local")
            ready.set()
            time.sleep(60)
        local, ready = threading.local(), threading.Event()
        threading.Thread(target=hold, daemon=True).start()
        ready.wait()
        in_child(lambda: None)
    """
    assert run_clean(forking(code)) == ["child status 0", "local"]


def test_reused_handle_forgets_other_threads_leases_and_locks():
    code = """
        def child():
            with shared.lease() as value:
                print(value, shared.leases, shared.forked)
            kid = make("kid", owner=shared)
            shared.close()
        shared = make("shared", after_fork="reuse", lock=lifeguard.Lock())
        call_in_thread(shared)
        in_child(child)
    """
    assert run_clean(forking(code)) == [
        *["shared 1 True", "kid", "child status 0", "call over", "shared"]
    ]


def test_lock_held_by_the_forking_thread_is_free_in_the_child():
    code = """
        def child():
            thread = threading.Thread(target=lambda: make("new", lock=lock).close())
            thread.start()
            thread.join()
        lock = lifeguard.Lock()
        with make("a", lock=lock) as a, lock, a.lease():
            in_child(child)
    """
    assert run_clean(forking(code)) == ["new", "child status 0", "a"]


def test_fork_inside_a_lease():
    code = """
        with make("a", warn=False).lease():
            in_child(lambda: None)
    """
    assert run_clean(forking(code)) == ["child status 0", "a"]


@pytest.mark.parametrize("cycles", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_forks_while_other_threads_make_and_close(cycles):
    code = f"""
        parent, lock = os.getpid(), lifeguard.Lock()
        def destroy(pid):
            if pid != os.getpid():
                os._exit(70)
        def churn():
            while True:
                with lifeguard.Handle(parent, destroy, lock=lock) as owner, owner.lease():
                    lifeguard.Handle(parent, destroy, owner=owner, warn=False)
        def child():
            with lifeguard.Handle(os.getpid(), destroy, lock=lock) as new, new.lease():
                pass
        sys.setswitchinterval(1e-4)
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        for _ in range({cycles}):
            in_child(child)
    """
    assert run_clean(forking(code), timeout=240) == ["child status 0"] * cycles


PROGRAM = """
import multiprocessing, sys, threading

def work():
    import lifeguard
    global handle
    handle = lifeguard.Handle("destroyed", print)
    def late():
        threading.main_thread().join()
        with handle.lease():
            print("thread over")
    threading.Thread(target=late).start()

if __name__ == "__main__":
    if sys.argv[2] == "early":
        import lifeguard
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("imported", ["early", "late"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_child_closes_after_its_threads(method, imported, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    code = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    assert run_clean(code, program, method, imported) == ["thread over", "destroyed"]


def test_the_parents_deferred_destructor_gives_the_child_no_lock():
    code = """
        def child():
            stop = call_in_thread(mine := lifeguard.Handle(1, None, lock=lock))
            make("new", lock=lock).close(wait=False)
            waiter = threading.Thread(target=lambda: mine.lease().release())
            waiter.start()
            time.sleep(0.4)  # for the waiter to look for a turn that nobody is using
            stop.set()
            waiter.join()
        lock = lifeguard.Lock()
        with lock:
            make("old", lock=lock).close(wait=False)
            in_child(child)
    """
    assert run_clean(forking(code)) == ["call over", "new", "child status 0", "old"]
