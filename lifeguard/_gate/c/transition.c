/* What surrounds a transition: the mutexes, fork, waking waiters, and who the holder is. */

#include "gate.h"

#ifndef _WIN32
#include <pthread.h>
#endif

Stripe stripes[STRIPES];
Link acting_leases;
unsigned generation;
PyObject *policy, *plain_options;

/* The holder that a thread had when it was last asked. The interpreter changes `context_ver`
 * whenever a task or a greenlet is switched to, so until then the answer stands. */
static struct {
    uint64_t thread, context;
    PyObject *holder;
#ifdef Py_GIL_DISABLED
    PyMutex mutex;
    char own_cache_line[128];
#endif
} known[64];

#ifdef Py_GIL_DISABLED
#define LOCK(entry) PyMutex_Lock(&(entry).mutex)
#define UNLOCK(entry) PyMutex_Unlock(&(entry).mutex)
#define RESET(entry) ((entry).mutex = (PyMutex){0})
#else
#define LOCK(entry) ((void)0)
#define UNLOCK(entry) ((void)0)
#define RESET(entry) ((void)0)
#endif

/* In a forked child, this runs before any Python code does. */
static void
new_generation(void)
{
    generation++;
    ring_clear(&acting_leases);
    for (size_t i = 0; i < STRIPES; i++) {
        ring_clear(&stripes[i].leases);
        RESET(stripes[i]);
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(known); i++) {
        RESET(known[i]);
    }
}

int
start_transitions(void)
{
    if (generation != 0) { /* the module is being imported again */
        return 0;
    }
    new_generation();
#ifndef _WIN32
    if (pthread_atfork(NULL, NULL, new_generation) != 0) {
        PyErr_NoMemory();
        return -1;
    }
#endif
    return 0;
}

static void
remember(PyObject *holder)
{
    PyThreadState *state = PyThreadState_Get();
    size_t i = state->id % Py_ARRAY_LENGTH(known);
    LOCK(known[i]);
    PyObject *former = known[i].holder;
    known[i].thread = state->id;
    known[i].context = state->context_ver;
    known[i].holder = Py_NewRef(holder);
    UNLOCK(known[i]);
    Py_XDECREF(former);
}

PyObject *
current_holder(void)
{
    PyThreadState *state = PyThreadState_Get();
    size_t i = state->id % Py_ARRAY_LENGTH(known);
    PyObject *holder = NULL;
    LOCK(known[i]);
    if (known[i].thread == state->id && known[i].context == state->context_ver) {
        holder = Py_XNewRef(known[i].holder);
    }
    UNLOCK(known[i]);
    if (holder == NULL &&
        (holder = PyObject_CallFunction(identify, "K", (unsigned long long)state->id)) != NULL) {
        remember(holder);
    }
    return holder;
}

/* Call a destructor in a copy of the context, with no request. `../../_core/context.py` says why.
 * That changes `context_ver` but not the holder, so the holder is remembered across it. */
int
call_apart(PyObject *context, PyObject *holder, PyObject *destructor, PyObject *value)
{
    if (PyContext_Enter(context) < 0) {
        return -1;
    }
    remember(holder);
    int status = status_of(PyObject_CallOneArg(destructor, value));
    status |= PyContext_Exit(context);
    remember(holder);
    return status;
}

/* The context for that. It is made before the claim, so that a failure here loses nothing. */
PyObject *
context_apart(void)
{
    PyObject *request, *context;
    if (PyContextVar_Get(current_request, NULL, &request) < 0) {
        return NULL;
    }
    if ((context = PyContext_CopyCurrent()) != NULL && request != Py_None) {
        int status = PyContext_Enter(context);
        if (status == 0) {
            status = status_of(PyContextVar_Set(current_request, Py_None));
            status |= PyContext_Exit(context);
        }
        if (status < 0) {
            Py_CLEAR(context);
        }
    }
    Py_DECREF(request);
    return context;
}

static unsigned long long
number(PyObject *holder, int field)
{
    return PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(holder, field));
}

int
shares_stack(PyObject *holder, PyObject *other)
{
    if (holder == NULL || other == NULL || holder == other) {
        return holder != NULL && holder == other;
    }
    return number(holder, HOLDER_THREAD) == number(other, HOLDER_THREAD) &&
           PyTuple_GET_ITEM(holder, HOLDER_GREENLET) == PyTuple_GET_ITEM(other, HOLDER_GREENLET);
}

int
is_this_thread(PyObject *holder)
{
    return holder != NULL && number(holder, HOLDER_IDENT) == PyThread_get_thread_ident();
}

Error
set_aside(void)
{
    Error error;
    PyErr_Fetch(&error.type, &error.value, &error.traceback);
    return error;
}

/* Raise `error` again, unless a newer one has been raised since. */
void
bring_back(Error error)
{
    if (!PyErr_Occurred()) {
        PyErr_Restore(error.type, error.value, error.traceback);
        return;
    }
    Py_XDECREF(error.type);
    Py_XDECREF(error.value);
    Py_XDECREF(error.traceback);
}

void
take_waiters(Transition *transition, PyObject **waiters)
{
    if (*waiters == NULL) {
        return;
    }
    if (transition->waiters == NULL) {
        transition->waiters = *waiters;
        *waiters = NULL;
        return;
    }
    /* Out of memory, they stay where they are; a sleeper looks again by itself. */
    Error earlier = set_aside();
    if (transition->more == NULL) {
        transition->more = PyList_New(0);
    }
    if (transition->more != NULL && PyList_Append(transition->more, *waiters) == 0) {
        Py_CLEAR(*waiters);
    }
    PyErr_Clear();
    bring_back(earlier);
}

static int
call_waiter(PyObject *waiter, int how)
{
    switch (how) {
    case WAKE_ASIDE:
        return status_of(POLICY("aside", "(O)", waiter));
    case WAKE_AS_COLLECTOR:
        return status_of(POLICY("as_collector", "OO", call_function, waiter));
    default:
        return status_of(PyObject_CallNoArgs(waiter));
    }
}

/* A waiter that raises, most likely for Ctrl-C, is tried once more and stops no other. */
static int
call_each(PyObject *waiters, int how)
{
    PyObject *waiter;
    int status = 0;
    for (Py_ssize_t at = 0; PyDict_Next(waiters, &at, NULL, &waiter);) {
        Error earlier = set_aside();
        if (call_waiter(waiter, how) < 0) {
            Error interrupt = set_aside();
            call_waiter(waiter, how);
            bring_back(interrupt);
            status = -1;
        }
        bring_back(earlier);
    }
    return status;
}

/* Leaves an error that was already set in place, unless it raises one of its own. */
int
call_waiters(Transition *transition, int how)
{
    int status = 0;
    if (transition->waiters == NULL) {
        return 0;
    }
    if (!Py_IsFinalizing()) {
        status = call_each(transition->waiters, how);
        for (Py_ssize_t i = 0; transition->more && i < PyList_GET_SIZE(transition->more); i++) {
            status |= call_each(PyList_GET_ITEM(transition->more, i), how);
        }
    }
    Py_CLEAR(transition->waiters);
    Py_CLEAR(transition->more);
    return status;
}
