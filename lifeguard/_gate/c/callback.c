/* What a function pointer calls. No exception leaves it, not even a Ctrl-C that is pending. The
 * guarded call that is running raises it instead. */

#include "gate.h"

#define MOST_ON_STACK 8

/* Guarded calls ----------------------------------------------------------------------------- */

/* Not on the C stack, which a switch of greenlets overwrites. */
typedef struct {
    Link link;
    PyObject *holder; /* borrowed */
    PyObject *caught; /* a list, made when it is first asked for */
} Running;

/* The calls, oldest first. With the GIL all threads share one ring, which is quicker to reach than
 * a thread's own, and one record is kept for the next call. */
#ifdef Py_GIL_DISABLED
static THREAD_LOCAL Link running;
#else
static Link running;
#endif
static Running *spare;

static inline Running *
new_running(void)
{
    Running *call = spare;
    if (call == NULL) {
        return PyMem_Malloc(sizeof(Running));
    }
    spare = NULL;
    return call;
}

static inline void
free_running(Running *call)
{
#ifndef Py_GIL_DISABLED
    if (spare == NULL) {
        spare = call;
        return;
    }
#endif
    PyMem_Free(call);
}

/* Takes the error that is set. */
static PyObject *
take_exception(void)
{
    Error error = set_aside();
    PyErr_NormalizeException(&error.type, &error.value, &error.traceback);
    if (error.traceback != NULL) {
        PyException_SetTraceback(error.value, error.traceback);
    }
    Py_XDECREF(error.type);
    Py_XDECREF(error.traceback);
    return error.value;
}

PyObject *
call_catching(PyObject *holder, PyObject *function, PyObject *const *args, size_t count,
              PyObject *keywords)
{
    Link *ring = &running;
    Running *call = new_running();
    if (call == NULL) {
        return PyErr_NoMemory();
    }
    if (ring->next == NULL) {
        ring_clear(ring);
    }
    call->holder = holder;
    call->caught = NULL;
    ring_append(ring, &call->link);
    PyObject *result = PyObject_Vectorcall(function, args, count, keywords);
    PyObject *caught = call->caught;
    ring_remove(&call->link);
    free_running(call);

    if (caught != NULL && PyList_GET_SIZE(caught) > 0) {
        PyObject *own = result ? Py_NewRef(Py_None) : take_exception();
        Py_CLEAR(result);
        PyObject *error = POLICY("error_to_raise", "OO", caught, own);
        Py_DECREF(own);
        if (error != NULL) {
            PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
        }
    }
    Py_XDECREF(caught);
    return result;
}

static PyObject *
catching(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (check_arguments("O", args, count > 0) < 0) {
        return NULL;
    }
    PyObject *holder = current_holder();
    PyObject *result = holder ? call_catching(holder, args[0], args + 1, count - 1, keywords) : NULL;
    Py_XDECREF(holder);
    return result;
}

static PyObject *
caught_here(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *holder = current_holder(), *fresh = holder ? PyList_New(0) : NULL;
    PyObject *found = fresh ? Py_None : NULL;
    for (Link *at = running.previous; found == Py_None && at && at != &running; at = at->previous) {
        Running *call = ITEM(Running, link, at);
        if (shares_stack(call->holder, holder)) {
            call->caught = call->caught ? call->caught : Py_NewRef(fresh);
            found = call->caught;
        }
    }
    Py_XINCREF(found);
    Py_XDECREF(fresh);
    Py_XDECREF(holder);
    return found;
}

PyMethodDef callback_functions[] = {
    {"catching", METHOD(catching), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"caught_here", METHOD(caught_here), METH_NOARGS, NULL},
    {0},
};

/* Callback ---------------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function; /* under the node's mutex; the rest are fixed */
    PyObject *instance, *pin, *report, *fallback, *usual, *check;
    Node *node;
} Callback;

/* Stores a pin or NULL, and with a pin the function or NULL. */
static int
pin(Callback *self, Lease **lease, PyObject **function)
{
    PyObject *holder = current_holder();
    if (!holder || !(*lease = new_lease(self->node, ROLE_CALLBACK, NULL, NULL, holder))) {
        return -1;
    }
    Transition transition = begin_for(*lease);
    int admitted = admit(&transition, *lease, 0);
    *function = Py_XNewRef(self->function);
    end(&transition);
    if (admitted) {
        return 0;
    }
    Py_CLEAR(*lease);
    PyObject *other = PyObject_CallNoArgs(self->pin);
    if (other != NULL && Py_IS_TYPE(other, &LeaseType)) {
        *lease = (Lease *)other;
        return 0;
    }
    return status_of(other);
}

/* Returns NULL with no error set if the instance is gone, which is reported as None. */
static PyObject *
call_method(Callback *self, PyObject *function, PyObject *const *args, Py_ssize_t count)
{
    PyObject *on_stack[MOST_ON_STACK], *instance, *result = NULL;
#if PY_VERSION_HEX < 0x030D0000
    instance = Py_XNewRef(OR_NULL(PyWeakref_GET_OBJECT(self->instance)));
#else
    PyWeakref_GetRef(self->instance, &instance);
#endif
    if (instance != NULL && count < MOST_ON_STACK) {
        on_stack[0] = instance;
        for (Py_ssize_t i = 0; i < count; i++) {
            on_stack[i + 1] = args[i];
        }
        result = PyObject_Vectorcall(function, on_stack, count + 1, NULL);
    }
    else if (instance != NULL) {
        PyObject *method = PyMethod_New(function, instance);
        result = method ? PyObject_Vectorcall(method, args, count, NULL) : NULL;
        Py_XDECREF(method);
    }
    else {
        status_of(PyObject_CallOneArg(self->report, Py_None));
    }
    Py_XDECREF(instance);
    return result;
}

static PyObject *
run(Callback *self, PyObject *function, PyObject *const *args, Py_ssize_t count)
{
    if (Py_EnterRecursiveCall(" in a callback")) {
        return NULL;
    }
    PyObject *result = self->instance == Py_None
                           ? PyObject_Vectorcall(function, args, count, NULL)
                           : call_method(self, function, args, count);
    Py_LeaveRecursiveCall();
    if (result != NULL && (PyObject *)Py_TYPE(result) != self->usual &&
        (self->check == Py_None || status_of(PyObject_CallOneArg(self->check, result)) < 0)) {
        Py_CLEAR(result);
    }
    return result;
}

static void
report(Callback *self)
{
    PyObject *error = take_exception();
    if (status_of(PyObject_CallOneArg(self->report, error)) < 0) {
        PyErr_WriteUnraisable(self->report);
    }
    Py_XDECREF(error);
}

static PyObject *
callback_call(Callback *self, PyObject *const *args, size_t flagged_count,
              PyObject *Py_UNUSED(keywords))
{
    Lease *lease = NULL;
    PyObject *function = NULL, *result = NULL;
    Py_INCREF(self); /* the pointer has only lent it, and this keeps both from the collector */
    if (!Py_IsFinalizing() && pin(self, &lease, &function) == 0 && lease && function) {
        result = run(self, function, args, PyVectorcall_NARGS(flagged_count));
    }
    if (result == NULL && PyErr_Occurred()) {
        report(self);
    }
    Py_XDECREF(function);
    if (lease != NULL && release(lease, 0) < 0) {
        report(self);
    }
    Py_XDECREF(lease);
    result = result ? result : Py_NewRef(self->fallback);
    Py_DECREF(self);
    return result;
}

static PyObject *
callback_retire(Callback *self, PyObject *Py_UNUSED(ignored))
{
    Transition transition = begin(self->node);
    PyObject *function = self->function;
    self->function = NULL;
    end(&transition);
    Py_XDECREF(function);
    Py_RETURN_NONE;
}

#define FIELDS(self)                                                                              \
    {(PyObject *)(self)->node, (self)->pin,  (self)->function, (self)->instance,                  \
     (self)->report,           (self)->fallback, (self)->usual, (self)->check}

static PyObject *
callback_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject **given = PySequence_Fast_ITEMS(args);
    if (check_arguments("NOOOOOOO", given, PyTuple_GET_SIZE(args)) < 0) {
        return NULL;
    }
    if (given[3] != Py_None && !PyWeakref_CheckRef(given[3])) {
        return PyErr_Format(PyExc_TypeError, "not a weak reference");
    }
    Callback *self = (Callback *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->vectorcall = (vectorcallfunc)callback_call;
        self->node = (Node *)Py_NewRef(given[0]);
        self->pin = Py_NewRef(given[1]);
        self->function = Py_NewRef(given[2]);
        self->instance = Py_NewRef(given[3]);
        self->report = Py_NewRef(given[4]);
        self->fallback = Py_NewRef(given[5]);
        self->usual = Py_NewRef(given[6]);
        self->check = Py_NewRef(given[7]);
    }
    return (PyObject *)self;
}

static int
callback_traverse(Callback *self, visitproc visit, void *arg)
{
    PyObject *fields[] = FIELDS(self);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_VISIT(fields[i]);
    }
    return 0;
}

static void
callback_dealloc(Callback *self)
{
    PyObject_GC_UnTrack(self);
    PyObject *fields[] = FIELDS(self);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_XDECREF(fields[i]);
    }
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef callback_methods[] = {
    {"retire", METHOD(callback_retire), METH_NOARGS, NULL},
    {0},
};

PyTypeObject CallbackType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Callback",
    .tp_basicsize = sizeof(Callback),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Callback, vectorcall),
    .tp_new = callback_new,
    .tp_call = PyVectorcall_Call,
    .tp_traverse = (traverseproc)callback_traverse,
    .tp_dealloc = (destructor)callback_dealloc,
    .tp_methods = callback_methods,
};
