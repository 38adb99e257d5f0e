/* What a function pointer calls. No exception leaves it, not even a Ctrl-C that is pending. The
 * guarded call that is running raises it instead. */

#include "gate.h"

#define MOST_ON_STACK 8

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function; /* under the node's mutex; the rest are fixed */
    PyObject *instance, *pin, *report, *fallback, *usual, *check;
    Node *node;
} Callback;

/* Takes the error that is set. */
PyObject *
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
