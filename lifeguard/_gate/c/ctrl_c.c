/* Holding Ctrl-C back while a destructor runs on the main thread. A second one gets through.
 *
 * The twin swaps the Python handler for that. Here it would cost two system calls, and drop any C
 * handler that a library has chained to Python's. So a C handler is put in front of Python's, and
 * stays. `signal.signal` removes it, which is why each hold asks the system whether it is there. */

#include "gate.h"

#include <signal.h>

typedef void (*Handler)(int);

unsigned long main_thread;

static Handler pythons; /* the first that was found, and the only one that is ever wrapped */
static volatile sig_atomic_t holds, is_held_back;

static void
on_ctrl_c(int number)
{
    if (holds > 0 && !is_held_back) {
        is_held_back = 1;
#ifdef _WIN32
        signal(number, on_ctrl_c); /* it has been reset */
#endif
        return;
    }
    is_held_back = 0;
    pythons(number);
}

/* Another library's handler may call the one that it replaced, which could be ours. */
static int
should_wrap(Handler found)
{
    if (pythons == NULL && found != SIG_DFL && found != SIG_IGN && found != SIG_ERR) {
        pythons = found;
    }
    return pythons != NULL && found == pythons;
}

static void
wrap_handler(void)
{
#ifdef _WIN32
    if (should_wrap(PyOS_getsig(SIGINT))) {
        signal(SIGINT, on_ctrl_c);
    }
#else
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) == 0 && !(action.sa_flags & SA_SIGINFO) &&
        should_wrap(action.sa_handler)) {
        action.sa_handler = on_ctrl_c;
        sigaction(SIGINT, &action, NULL);
    }
#endif
}

/* Returns 1 if `release_ctrl_c` is to be called, or 0; or -1 for a signal that had come already. */
int
hold_ctrl_c(void)
{
    if (PyThread_get_thread_ident() != main_thread || Py_IsFinalizing()) {
        return 0;
    }
    if (holds++ > 0) {
        return 1;
    }
    wrap_handler();
    if (PyErr_CheckSignals() < 0) {
        release_ctrl_c();
        return -1;
    }
    return 1;
}

/* The signal is raised at the next line of Python. One that comes between these two steps finds no
 * hold, and so is passed on by the handler. */
void
release_ctrl_c(void)
{
    if (holds > 0 && --holds == 0 && is_held_back) {
        on_ctrl_c(SIGINT);
    }
}

/* In a forked child. Its thread may never return from the destructor that it is in. */
void
forget_ctrl_c(void)
{
    main_thread = PyThread_get_thread_ident();
    holds = is_held_back = 0;
}
