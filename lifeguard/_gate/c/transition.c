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
    forget_ctrl_c();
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

/* A thread state will not do: a thread that C made gets a new one for each callback. */
static unsigned long long
thread_number(void)
{
    static unsigned long long numbers;
    static THREAD_LOCAL unsigned long long mine;
    if (mine == 0) {
        Transition transition = begin(NULL);
        mine = ++numbers;
        end(&transition);
    }
    return mine;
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
    if (holder == NULL && (holder = PyObject_CallFunction(identify, "K", thread_number()))) {
        remember(holder);
    }
    return holder;
}

/* Call a destructor in a copy of the context, with no canceller. `../../_core/context.py` says why.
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
    PyObject *current, *context;
    if (PyContextVar_Get(canceller, NULL, &current) < 0) {
        return NULL;
    }
    if ((context = PyContext_CopyCurrent()) != NULL && current != Py_None) {
        int status = PyContext_Enter(context);
        if (status == 0) {
            status = status_of(PyContextVar_Set(canceller, Py_None));
            status |= PyContext_Exit(context);
        }
        if (status < 0) {
            Py_CLEAR(context);
        }
    }
    Py_DECREF(current);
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

/* `whole` of `../../_platform/interrupts.py`, with no first line on which Ctrl-C could land. Leaves
 * an error that was already set in place, unless it raises one of its own. */
int
call_whole(PyObject *function, PyObject *const *args, size_t count)
{
    Error earlier = set_aside();
    int status = status_of(PyObject_Vectorcall(function, args, count, NULL));
    if (status < 0) {
        Error interrupt = set_aside();
        status_of(PyObject_Vectorcall(function, args, count, NULL));
        bring_back(interrupt);
    }
    bring_back(earlier);
    return status;
}

static int
call_each(PyObject *waiters, int how)
{
    PyObject *args[] = {call_function, NULL};
    int status = 0;
    for (Py_ssize_t at = 0; PyDict_Next(waiters, &at, NULL, &args[1]);) {
        status |= how == WAKE_ASIDE          ? call_whole(policy_aside, args + 1, 1)
                  : how == WAKE_AS_COLLECTOR ? call_whole(policy_as_collector, args, 2)
                                             : call_whole(args[1], NULL, 0);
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
