/* Making sure that a signal ends the process, whatever Python is doing. Linux only.
 *
 * Python runs a handler only when its main thread comes back to bytecode, which may be never. So a C
 * handler stands in front of Python's. At the first signal it starts a kernel timer, which sends the
 * same signal again and again:
 *
 *   - Until `hush`, each one reminds Python. That also covers a signal that came just before the main
 *     thread began to block, and so interrupted nothing.
 *   - Once the time is up, the handler restores the default action and dies by the signal.
 *
 * It needs no thread and no GIL, and calls only what is safe in a signal handler. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#define SECOND 1000000000LL
#define REMINDER (SECOND / 50)

static struct {
    timer_t timer;
    void (*_Atomic pythons)(int); /* the C handler that this one stands in front of, if any */
    atomic_int owner; /* the process that made the timer; a forked child has none */
} guards[NSIG];

static pthread_t main_thread;
static atomic_llong patience, began;
static atomic_int received, is_hushed, is_called_off;

static long long
now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void
set_timer(int number, long long first, long long interval)
{
    struct itimerspec times = {{interval / SECOND, interval % SECOND},
                               {first / SECOND, first % SECOND}};
    timer_settime(guards[number].timer, 0, &times, NULL);
}

static void
die(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
    _exit(128 + number); /* the first process of a container is not killed by that */
}

static void
on_signal(int number)
{
    static const char late[] = "lifeguard: out of time after a signal, so ending the process before "
                               "every handle is destroyed. If the main thread was in a long call, "
                               "make that call with interruptible=True\n";
    int saved_errno = errno;
    if (guards[number].owner != getpid()) {
        die(number); /* a child that has just been forked, whose Python would forget the signal */
    }
    long long never = 0;
    if (atomic_compare_exchange_strong(&began, &never, now())) {
        received = number;
        set_timer(number, REMINDER, REMINDER);
    }
    if (!is_called_off && now() - began >= patience) {
        struct pollfd error = {STDERR_FILENO, POLLOUT, 0};
        if (poll(&error, 1, 0) == 1 && error.revents == POLLOUT) { /* or it could block */
            (void)!write(STDERR_FILENO, late, sizeof(late) - 1);
        }
        die(received ? received : number);
    }
    if (!is_hushed || is_called_off) {
        void (*pythons)(int) = guards[number].pythons;
        if (pythons != NULL) {
            pythons(number);
        }
        if (!pthread_equal(pthread_self(), main_thread)) {
            pthread_kill(main_thread, number); /* only a signal on that thread ends its sleep */
        }
    }
    errno = saved_errno;
}

static PyObject *
guard(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number;
    unsigned long ident;
    if (!PyArg_ParseTuple(args, "ik", &number, &ident)) {
        return NULL;
    }
    if (number < 1 || number >= NSIG) {
        return PyErr_Format(PyExc_ValueError, "no signal has the number %d", number);
    }
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    if (guards[number].owner != getpid() &&
        timer_create(CLOCK_MONOTONIC, &event, &guards[number].timer) < 0) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    main_thread = (pthread_t)ident;
    guards[number].owner = getpid();
    struct sigaction found, action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
    if (sigaction(number, NULL, &found) < 0 || found.sa_flags & SA_SIGINFO) {
        Py_RETURN_NONE; /* Python's is never of that kind */
    }
    if (found.sa_handler != on_signal) {
        int is_function = found.sa_handler != SIG_DFL && found.sa_handler != SIG_IGN;
        guards[number].pythons = is_function ? found.sa_handler : NULL;
    }
    sigaction(number, &action, NULL);
    Py_RETURN_NONE;
}

static PyObject *
set_patience(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    double given = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) {
        return NULL;
    }
    patience = (long long)((given < 1e9 ? given : 1e9) * SECOND);
    Py_RETURN_NONE;
}

static PyObject *
waited(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return began ? PyFloat_FromDouble((double)(now() - began) / SECOND) : Py_NewRef(Py_None);
}

static PyObject *
hush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    is_hushed = 1;
    if (received && !is_called_off) {
        long long left = began + patience - now();
        set_timer(received, left > 0 ? left : 1, REMINDER);
    }
    Py_RETURN_NONE;
}

static PyObject *
remind(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    is_hushed = 0;
    if (received && !is_called_off) {
        set_timer(received, REMINDER, REMINDER);
    }
    Py_RETURN_NONE;
}

static PyObject *
call_off(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    if (received) {
        set_timer(received, 0, 0);
        is_called_off = 1;
    }
    Py_RETURN_NONE;
}

static PyObject *
end_process(PyObject *Py_UNUSED(module), PyObject *number)
{
    die((int)PyLong_AsLong(number));
    return NULL;
}

static int
call_pending(void *function)
{
    PyObject *result = PyObject_CallNoArgs(function);
    Py_DECREF(function);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyObject *
call_on_main(PyObject *Py_UNUSED(module), PyObject *function)
{
    if (Py_AddPendingCall(call_pending, Py_NewRef(function)) < 0) {
        Py_DECREF(function);
    }
    Py_RETURN_NONE;
}

static void
forget_signal(void)
{
    began = received = is_hushed = is_called_off = 0;
}

static PyMethodDef functions[] = {
    {"call_off", call_off, METH_NOARGS, NULL},
    {"call_on_main", call_on_main, METH_O, NULL},
    {"end_process", end_process, METH_O, NULL},
    {"guard", guard, METH_VARARGS, NULL},
    {"hush", hush, METH_NOARGS, NULL},
    {"remind", remind, METH_NOARGS, NULL},
    {"set_patience", set_patience, METH_O, NULL},
    {"waited", waited, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "lifeguard._platform._backstop",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC
PyInit__backstop(void)
{
    if (pthread_atfork(NULL, NULL, forget_signal) != 0) {
        return PyErr_NoMemory();
    }
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module != NULL) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
