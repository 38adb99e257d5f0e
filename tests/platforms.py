"""What differs between platforms for the tests: signals, and which tests cannot run.

`send_signal` signals this process as if from outside, and `killed_by` is the status if that ends
it. INTERRUPTED is the status after an uncaught KeyboardInterrupt. C_LIBRARY is for `ctypes.CDLL`.

`conftest.py` skips the tests listed here. A pattern is matched against a test's id, less its
leading "tests/".
"""

import ctypes
import os
import signal
import sys
import sysconfig
from fnmatch import fnmatchcase

if sys.platform == "win32":
    C_LIBRARY, INTERRUPTED = "ucrtbase", 0xC000013A
    send_signal = signal.raise_signal  # os.kill would end the process outright

    def killed_by(number):
        return 3

else:
    C_LIBRARY, INTERRUPTED = None, -signal.SIGINT

    def send_signal(number):
        os.kill(os.getpid(), number)

    def killed_by(number):
        return -number


_WINDOWS = {
    "Windows has no fork": [
        "*::*fork*",
        "core/test_fork.py::test_child_destroys_only_what_it_made",
        "core/test_fork.py::test_inherited_values_are_not_deallocated*",
        "core/test_fork.py::test_reused_handle_forgets*",
        "core/test_fork.py::test_the_parents_deferred_destructor*",
        "ort/test_fork.py*",
    ],
    "Windows has no fork, in which `python -m tests.proof` runs each check": [
        "proof/test_injection.py*",
        "proof/test_memory.py*",
        "proof/test_model.py*",
        "proof/test_mutants.py::test_a_broken_rule_is_caught*",
        "proof/test_schedules.py*",
        "proof/test_soak.py*",
    ],
    "its servers are driven by POSIX signals": [
        "service/test_isolated.py*",
        "service/test_models.py*",
        "service/test_service.py*",
    ],
    "it reads Linux's /proc": [
        "core/test_handle.py::test_import_loads_only_the_standard_library*",
        "core/test_lease.py::test_new_thread_is_not_mistaken_for_a_dead_holder",
        "calls/test_deadline.py::test_with_nothing_due_our_threads_never_wake",
        "audit/watch/test_memory.py::test_statistics_that_are_dear*",
    ],
    "its control relies on glibc's poisoned heap, or on death by a signal": [
        "core/test_exit.py::test_control_freeing_at_exit*",
        "ort/test_borrowed.py::test_control_a_stock_session_reads_freed_memory",
        "ort/test_exit.py::test_control_a_stock_session_crashes_at_exit",
        "ort/test_shared_binding.py::test_reading_an_output_that_was_never_computed",
        "binding/*::test_control*crash*",
    ],
    "Windows cannot signal one thread": ["core/test_signals.py::test_signal_while_joining_threads"],
    "Windows refuses the stack size that makes threads fail": ["*test_with_no_thread_to_be_had*"],
    "Windows cannot watch fds, maps or native threads": [
        "audit/test_baseline.py::test_it_holds_in_another_checkout",
        "audit/test_sessions.py::test_a_session_that_is_kept_leaks_its_pool_too",
        "audit/watch/test_children.py::test_multiprocessings_helpers_are_kept*",
        "audit/watch/test_kept.py*",
        "audit/watch/test_memory.py::test_no_trace_function_is_set",
        "test_docs.py::test_code_runs?audits.md?",
    ],
    "Windows has no zombies, shell, Unix sockets or POSIX shared memory": [
        "audit/watch/test_children.py::test_*unreaped*",
        "audit/watch/test_children.py::test_looking_reaps_nothing",
        "audit/watch/test_children.py::test_an_abandoned_grandchild",
        "audit/watch/test_children.py::test_a_running_childs_own_children_are_its_to_end",
        "audit/watch/test_children.py::test_a_child_that_is_dropped_unwaited",
        "audit/watch/test_ipc.py*",
        "audit/watch/test_temp.py::test_each_way_to_leave*?socket?",
    ],
    "Windows has no interval timer": [
        "core/test_collector.py::test_collector_callbacks_do_not_swallow_ctrl_c*",
        "core/test_lease.py::test_*ctrl_c_*",
        "calls/test_process.py::test_control_an_ordinary_exit_method*",
        "*ctrl_c_at_any_instant*",
        "calls/test_process.py::test_a_signal_handler_may_close*",
    ],
}

_WINE = {
    "Trio needs a socket control that Wine 8 lacks": ["*trio*", "soak/*"],
    "Wine 8 makes no symbolic links": [
        "audit/watch/test_temp.py::test_each_way_to_leave*?symlink?"
    ],
}

_SKIPPED = {"win32": _WINDOWS}.get(sys.platform, {})
if sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
    _SKIPPED |= _WINE
if sys.version_info[:2] == (3, 14):
    _SKIPPED["Ctrl-C can make 3.14 skip any __exit__, a threading.Lock's too (cpython#148874)"] = [
        "core/test_interrupts.py::test_ctrl_c_leaves_no_lock_held*"
    ]
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    _SKIPPED["lmdb turns the GIL back on, with a warning"] = ["binding/*lmdb*"]
    _SKIPPED["with no GIL, Python's objects are in mimalloc's heap, not in glibc's"] = [
        "serving/cache/test_results.py::test_the_memory_of_any_result_goes_back*",
        "ort/test_memory.py::test_a_small_top_comes_back*",
    ]
    _SKIPPED["with no GIL, what another thread drops is freed a moment later"] = [
        "serving/cache/test_loading.py::test_a_plain_result_is_let_go_of_before_the_next_load",
    ]


def reason_to_skip(test_id):
    name = test_id.removeprefix("tests/")
    matches = (why for why, each in _SKIPPED.items() if any(fnmatchcase(name, p) for p in each))
    return next(matches, None)
