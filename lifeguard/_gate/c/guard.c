/* A function that leases its handle arguments. */

#include "gate.h"

#define MOST_ARGUMENTS 24

/* The calls that are running, for `../twin/callback.py`'s `catching` ------------------------ */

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
static Link running = {&running, &running};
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

/* Takes both references. With no result, the function has raised. */
static Py_NO_INLINE PyObject *
raise_caught(PyObject *caught, PyObject *result)
{
    if (PyList_GET_SIZE(caught) > 0) {
        PyObject *own = result ? Py_NewRef(Py_None) : take_exception();
        Py_CLEAR(result);
        PyObject *error = POLICY("error_to_raise", "OO", caught, own);
        Py_DECREF(own);
        if (error != NULL) {
            PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
        }
    }
    Py_DECREF(caught);
    return result;
}

static inline Py_ALWAYS_INLINE PyObject *
call_catching(PyObject *holder, PyObject *function, PyObject *const *args, size_t count,
              PyObject *keywords)
{
    Link *ring = &running;
    Running *call = new_running();
    if (call == NULL) {
        return PyErr_NoMemory();
    }
#ifdef Py_GIL_DISABLED
    if (ring->next == NULL) {
        ring_clear(ring);
    }
#endif
    call->holder = holder;
    call->caught = NULL;
    ring_append(ring, &call->link);
    PyObject *result = PyObject_Vectorcall(function, args, count, keywords);
    PyObject *caught = call->caught;
    ring_remove(&call->link);
    free_running(call);

    return caught == NULL ? result : raise_caught(caught, result);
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

PyMethodDef guard_functions[] = {
    {"catching", METHOD(catching), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"caught_here", METHOD(caught_here), METH_NOARGS, NULL},
    {0},
};

/* Guard ------------------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function, *slowly, *first, *dict, *weak_references;
    Py_ssize_t declared; /* only a hint to ask `slowly`, so threads may race on it */
    int counts_depth;    /* Python does, for a function with no vectorcall such as ctypes' */
} Guard;

/* The twin of `find_handle` in the core. Stores a new reference or NULL. */
static int
find_handle(PyObject *object, PyObject **handle)
{
    *handle = NULL;
    if (PyLong_CheckExact(object) || object == Py_None || PyBytes_CheckExact(object) ||
        PyFloat_CheckExact(object)) {
        return 0;
    }
    if (Py_TYPE(object)->tp_base == &HandleType || PyObject_TypeCheck(object, &HandleType)) {
        *handle = Py_NewRef(object);
        return 0;
    }
    if (strncmp(Py_TYPE(object)->tp_name, "_cffi_backend.", 14) == 0) {
        return 0;
    }
    if (PyObject_GetOptionalAttr(object, handle_name, handle) < 0) {
        return -1;
    }
    if (*handle && !PyObject_TypeCheck(*handle, &HandleType)) {
        Py_CLEAR(*handle);
    }
    return 0;
}

/* Whether ctypes would cut this short, if it had no type to convert it to. */
static int
is_wide_int(PyObject *value)
{
    int overflow;
    long long number = PyLong_Check(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
    return PyLong_Check(value) && (overflow || number > INT_MAX || number < INT_MIN);
}

/* One call takes one place in a lock, however many of its handles share it. */
static Lock *
lock_to_take(Node *node, Lease **earlier, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (earlier[i]->lock == node->lock) {
            return NULL;
        }
    }
    return node->lock;
}

/* Lease a handle. Stores its value, which stays while the lease does; or NULL, if the case is not
 * the plain one. */
static Lease *
lease_plainly(PyObject *handle, PyObject *holder, Lease **earlier, Py_ssize_t count,
              PyObject **value)
{
    Node *node = node_of((Handle *)handle);
    Lock *lock = node ? lock_to_take(node, earlier, count) : NULL;
    Lease *lease = node ? new_lease(node, ROLE_CALL, lock, handle, Py_NewRef(holder)) : NULL;
    if (lease != NULL) {
        lease->is_bound = 1;
        Transition transition = begin_for(lease);
        int is_plain = admit(&transition, lease, 1) && lease->place != IN_LINE && !node->tracked &&
                       !audited;
        *value = is_plain ? OR_NONE(node->value) : NULL;
        end(&transition);
    }
    return lease;
}

static int
may_be_lazy(PyObject *result)
{
    return PyCoro_CheckExact(result) || PyAsyncGen_CheckExact(result) ||
           (Py_TYPE(result)->tp_iternext != NULL && PyIter_Check(result));
}

static PyObject *
call_slowly(Guard *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
    int status = positional && named ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        PyTuple_SET_ITEM(positional, i, Py_NewRef(args[i]));
    }
    for (Py_ssize_t i = 0; status == 0 && keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        status = PyDict_SetItem(named, PyTuple_GET_ITEM(keywords, i), args[count + i]);
    }
    if (status == 0) {
        result = PyObject_CallFunctionObjArgs(self->slowly, self, positional, named, NULL);
    }
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

/* Python 3.12 and 3.13 limit the count of nested C calls, and expect each to take little stack. A
 * guard's frame holds its arguments and leases, so it counts as several. */
#define DEPTH (PY_MINOR_VERSION == 12 || PY_MINOR_VERSION == 13 ? 3 : 1)

static void
leave_depth(int levels)
{
    while (levels-- > 0) {
        Py_LeaveRecursiveCall();
    }
}

static int
enter_depth(void)
{
    for (int levels = 0; levels < DEPTH; levels++) {
        if (Py_EnterRecursiveCall(" in a guarded function")) {
            leave_depth(levels);
            return 1;
        }
    }
    return 0;
}

static PyObject *
guard_call(Guard *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count), taken = 0;
    Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    PyObject *values[MOST_ARGUMENTS + 1], *result = NULL;
    Lease *leases[MOST_ARGUMENTS + 1];
    PyObject *holder = current_holder();
    int is_plain = total <= MOST_ARGUMENTS, failed = holder == NULL;
    values[0] = Py_None;

    for (Py_ssize_t i = self->first == Py_None; is_plain && !failed && i <= total; i++) {
        PyObject *handle;
        values[i] = i ? args[i - 1] : self->first;
        failed = find_handle(values[i], &handle) < 0;
        if (handle != NULL) {
            leases[taken] = lease_plainly(handle, holder, leases, taken, &values[i]);
            failed = leases[taken] == NULL;
            taken += !failed;
            is_plain = failed || (values[i] && !(i > self->declared && is_wide_int(values[i])));
            Py_DECREF(handle);
        }
    }
    if (is_plain && !failed && self->counts_depth) {
        failed = enter_depth();
    }
    if (is_plain && !failed) {
        size_t offered = count | PY_VECTORCALL_ARGUMENTS_OFFSET;
        result = call_catching(holder, self->function, values + 1, offered, keywords);
        if (self->counts_depth) {
            leave_depth(DEPTH);
        }
        if (result != NULL && taken > 0 && may_be_lazy(result) &&
            status_of(POLICY("check_result", "(O)", result)) < 0) {
            Py_CLEAR(result);
        }
    }
    while (taken > 0) {
        if (leave_block(leases[--taken]) < 0) {
            Py_CLEAR(result);
            failed = 1;
        }
        Py_DECREF(leases[taken]);
    }
    Py_XDECREF(holder);
    return is_plain || failed ? result : call_slowly(self, args, count, keywords);
}

static PyObject *
guard_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *function, *slowly, *first;
    if (!PyArg_UnpackTuple(args, "Guard", 3, 3, &function, &slowly, &first)) {
        return NULL;
    }
    Guard *self = (Guard *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->vectorcall = (vectorcallfunc)guard_call;
        self->function = Py_NewRef(function);
        self->counts_depth = PyType_HasFeature(Py_TYPE(function), Py_TPFLAGS_HAVE_VECTORCALL);
        self->slowly = Py_NewRef(slowly);
        self->first = Py_NewRef(first);
    }
    return (PyObject *)self;
}

static PyObject *
guard_get(Guard *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    int binds = instance && instance != Py_None && Py_TYPE(self->function)->tp_descr_get;
    return binds ? PyMethod_New((PyObject *)self, instance) : Py_NewRef(self);
}

static PyObject *
get_forwarded(Guard *self, void *name)
{
    return PyObject_GetAttrString(self->function, name);
}

static int
set_forwarded(Guard *self, PyObject *value, void *name)
{
    self->declared = 0;
    return PyObject_SetAttrString(self->function, name, value);
}

static int
guard_traverse(Guard *self, visitproc visit, void *arg)
{
    Py_VISIT(self->function);
    Py_VISIT(self->slowly);
    Py_VISIT(self->first);
    Py_VISIT(self->dict);
    return 0;
}

static void
guard_dealloc(Guard *self)
{
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->function);
    Py_XDECREF(self->slowly);
    Py_XDECREF(self->first);
    Py_XDECREF(self->dict);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef guard_members[] = {
    {"_first", T_OBJECT_EX, offsetof(Guard, first), READONLY, NULL},
    {"_function", T_OBJECT_EX, offsetof(Guard, function), READONLY, NULL},
    {"_declared", T_PYSSIZET, offsetof(Guard, declared), 0, NULL},
    {0},
};

#define FORWARDED(name) {name, (getter)get_forwarded, (setter)set_forwarded, NULL, name}

static PyGetSetDef guard_getset[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    FORWARDED("restype"),
    FORWARDED("argtypes"),
    FORWARDED("errcheck"),
    {0},
};

PyTypeObject GuardType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Guard",
    .tp_basicsize = sizeof(Guard),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Guard, vectorcall),
    .tp_dictoffset = offsetof(Guard, dict),
    .tp_weaklistoffset = offsetof(Guard, weak_references),
    .tp_new = guard_new,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = (descrgetfunc)guard_get,
    .tp_traverse = (traverseproc)guard_traverse,
    .tp_dealloc = (destructor)guard_dealloc,
    .tp_members = guard_members,
    .tp_getset = guard_getset,
};
