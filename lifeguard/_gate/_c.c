/* The gate in C. `_python.py` describes the interface.
 *
 * A gate links its leases in a ring, without owning them; a lease owns its gate. The gate's
 * critical section protects the ring, the gate's flags, and every field of its leases. Nothing
 * that can run Python code (a call, a decref, allocating a tracked object) happens inside it, so
 * the same sections are atomic under the GIL. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x030D0000
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#define Py_IsFinalizing _Py_IsFinalizing
#define PyObject_GetOptionalAttr _PyObject_LookupAttr
#endif

typedef struct Link {
    struct Link *previous, *next;
} Link;

typedef struct {
    PyObject_HEAD
    Link ring;
    Py_ssize_t busy;
    PyObject *value;
    char closed, slow;
} Gate;

typedef struct {
    PyObject_HEAD
    Link link; /* link.next is NULL once released */
    Gate *gate;
    PyObject *handle, *hook, *task, *attached, *ticket, *note, *view;
    uint64_t thread; /* the holder's thread state id, which is never reused; 0 for none */
    unsigned long ident;
    char cancelled;
    char garbage; /* the collector is about to clear what it refers to: hand none of it out */
} Lease;

typedef struct {
    PyObject_HEAD
    Gate *gate;
} Entrance;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function, *slowly, *first, *dict, *weak_references;
} Guard;

/* `__enter__` or `__exit__` of a lease; with no lease, the descriptor on the class. A `with` block
 * makes two, and as ordinary bound methods they would be half of its cost. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Lease *lease;
    int is_exit;
} Method;

static PyTypeObject GateType, LeaseType, MethodType, EntranceType, GuardType;
static PyObject *current_task, *asyncio_name, *handle_name, *on_cancel_name, *handoff_name;

#define LEASE_AT(at) ((Lease *)((char *)(at) - offsetof(Lease, link)))
#define EACH_LINK(at, gate) for (Link *at = (gate)->ring.next; at != &(gate)->ring; at = at->next)
#define IS_CALL(lease) ((lease)->handle != NULL && (lease)->handle != Py_False)
#define OR_NONE(object) ((object) ? (PyObject *)(object) : Py_None)
#define POLICY(gate, ...) PyObject_CallMethod((PyObject *)(gate), __VA_ARGS__)
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Errors ---------------------------------------------------------------------------------- */

typedef struct {
    PyObject *type, *value, *traceback;
} Error;

static Error
set_aside(void)
{
    Error error;
    PyErr_Fetch(&error.type, &error.value, &error.traceback);
    return error;
}

/* Raise `error` again, unless a newer one has been raised since. */
static void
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

static int
status_of(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Spare objects, which save the allocator's time where the GIL protects them ---------------- */

#if defined(Py_GIL_DISABLED) || defined(__SANITIZE_ADDRESS__)
#define MOST_SPARES 0
#else
#define MOST_SPARES 8
#endif

typedef struct {
    unsigned count;
    PyObject *objects[MOST_SPARES + 1];
} Spares;

static Spares spare_leases, spare_methods;

static void *
allocate(Spares *spares, PyTypeObject *type)
{
    if (spares->count == 0) {
        return PyObject_GC_New(PyObject, type);
    }
    return PyObject_Init(spares->objects[--spares->count], type);
}

static void
recycle(Spares *spares, void *object)
{
    if (MOST_SPARES && spares && spares->count != MOST_SPARES) {
        spares->objects[spares->count++] = object;
    }
    else {
        PyObject_GC_Del(object);
    }
}

/* Taking and ending leases ---------------------------------------------------------------- */

/* Stores a new reference or NULL. Calls Python only on a thread whose event loop is running. */
static int
find_task(PyThreadState *state, PyObject **task)
{
    static PyObject *running_loop; /* threads that race to set it store the same function */
    *task = NULL;
    if (state->context == NULL) { /* every task runs in a context */
        return 0;
    }
    if (running_loop == NULL) {
        if (Py_IsFinalizing()) { /* sys.modules may be gone */
            return 0;
        }
        PyObject *asyncio = PyDict_GetItemWithError(PyImport_GetModuleDict(), asyncio_name);
        if (asyncio == NULL) {
            return PyErr_Occurred() ? -1 : 0;
        }
        if ((running_loop = PyObject_GetAttrString(asyncio, "_get_running_loop")) == NULL) {
            return -1;
        }
    }
    PyObject *loop = PyObject_CallNoArgs(running_loop);
    if (loop != NULL && loop != Py_None) {
        *task = PyObject_CallNoArgs(current_task);
    }
    int status = loop == Py_None || *task ? 0 : -1;
    Py_XDECREF(loop);
    return status;
}

static void
unlink_lease(Lease *lease)
{
    lease->link.previous->next = lease->link.next;
    lease->link.next->previous = lease->link.previous;
    lease->link.next = NULL;
    lease->gate->busy--;
}

/* Returns NULL with no error set if the gate is closed or slow and `force` is 0. The caller tracks
 * the lease if Python code will see it. */
static Lease *
admit(Gate *gate, PyObject *handle, PyObject *on_cancel, int handoff, int force)
{
    Lease *lease = allocate(&spare_leases, &LeaseType);
    if (lease == NULL) {
        return NULL;
    }
    lease->gate = (Gate *)Py_NewRef(gate);
    lease->link.next = NULL;
    lease->hook = lease->task = lease->attached = lease->ticket = lease->note = lease->view = NULL;
    lease->thread = lease->ident = lease->cancelled = lease->garbage = 0;
    lease->handle = handle == Py_None ? NULL : Py_NewRef(handle);
    if (on_cancel != Py_None) {
        if ((lease->hook = PyList_New(1)) == NULL) {
            goto refused;
        }
        PyList_SET_ITEM(lease->hook, 0, Py_NewRef(on_cancel));
    }
    if (!handoff) {
        PyThreadState *state = PyThreadState_Get();
        lease->thread = state->id;
        lease->ident = state->thread_id;
        if (find_task(state, &lease->task) < 0) {
            goto refused;
        }
    }
    Py_BEGIN_CRITICAL_SECTION(gate);
    force |= !(gate->closed || gate->slow);
    if (force) {
        lease->link = (Link){gate->ring.previous, &gate->ring};
        gate->ring.previous = gate->ring.previous->next = &lease->link;
        gate->busy++;
    }
    Py_END_CRITICAL_SECTION();
    if (force) {
        return lease;
    }
refused:
    Py_DECREF(lease);
    return NULL;
}

static PyObject *
tracked(Lease *lease)
{
    if (lease != NULL) {
        PyObject_GC_Track(lease);
    }
    return (PyObject *)lease;
}

static int
tell_ended(Gate *gate, PyObject *hook, PyObject *ticket, int dropped)
{
    if (!dropped) {
        return status_of(POLICY(gate, "_ended", "OO", OR_NONE(hook), OR_NONE(ticket)));
    }
    PyObject *ended = PyObject_GetAttrString((PyObject *)gate, "_ended");
    return status_of(POLICY(gate, "_as_collector", "NOO", ended, OR_NONE(hook), OR_NONE(ticket)));
}

/* Leaves an error that was already set in place, unless it raises one of its own. */
static int
release(Lease *lease, int dropped)
{
    Gate *gate = lease->gate;
    PyObject *hook;
    Lease was;
    int tell, status = 0;

    Py_BEGIN_CRITICAL_SECTION(gate);
    was.handle = lease->handle, was.task = lease->task, was.attached = lease->attached;
    was.ticket = lease->ticket, was.view = lease->view, hook = lease->hook;
    lease->handle = lease->task = lease->attached = lease->ticket = lease->view = NULL;
    /* A cancelled lease keeps its hook, so that every release waits for it. */
    lease->hook = lease->cancelled && !dropped ? Py_XNewRef(hook) : NULL;
    tell = lease->hook || (lease->link.next && (gate->closed || gate->slow));
    if (lease->link.next) {
        unlink_lease(lease);
    }
    Py_END_CRITICAL_SECTION();

    if (tell && !Py_IsFinalizing()) {
        Error earlier = set_aside();
        status = tell_ended(gate, hook, was.ticket, dropped);
        if (status < 0) { /* most likely Ctrl-C: finish the job, then let it through */
            Error interrupt = set_aside();
            tell_ended(gate, hook, was.ticket, dropped);
            bring_back(interrupt);
        }
        if (status < 0 && dropped) {
            PyErr_WriteUnraisable((PyObject *)gate);
        }
        bring_back(earlier);
    }
    Py_XDECREF(hook);
    Py_XDECREF(was.task);
    Py_XDECREF(was.ticket);
    Py_XDECREF(was.view);
    Py_XDECREF(was.attached);
    Py_XDECREF(was.handle);
    return status;
}

/* Release on leaving a `with` block or a guarded call. */
static int
leave(Lease *lease)
{
    if (release(lease, 0) < 0) {
        return -1;
    }
    if (!lease->cancelled || Py_IsFinalizing()) { /* no longer written, once unlinked */
        return 0;
    }
    Error earlier = set_aside();
    int status = status_of(POLICY(lease->gate, "_cut_off", NULL));
    bring_back(earlier);
    return status;
}

/* In the critical section. Returns a new reference to the hook to run, if any. */
static PyObject *
flag(Lease *lease)
{
    if (lease->link.next == NULL || !IS_CALL(lease)) {
        return NULL;
    }
    lease->cancelled = 1;
    return lease->garbage ? NULL : Py_XNewRef(lease->hook);
}

/* Parse `(*, on_cancel=None, handoff=False)`. */
static int
lease_options(const char *name, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
              PyObject **on_cancel, int *handoff)
{
    *on_cancel = Py_None, *handoff = 0;
    if (count > 0) {
        PyErr_Format(PyExc_TypeError, "%s() takes no positional arguments", name);
        return -1;
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *key = PyTuple_GET_ITEM(keywords, i);
        if (key == on_cancel_name || PyUnicode_Compare(key, on_cancel_name) == 0) {
            *on_cancel = args[i];
        }
        else if (PyUnicode_Compare(key, handoff_name) != 0) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", name, key);
            return -1;
        }
        else if ((*handoff = PyObject_IsTrue(args[i])) < 0) {
            return -1;
        }
    }
    if (*on_cancel != Py_None && !PyCallable_Check(*on_cancel)) {
        PyErr_Format(PyExc_TypeError, "on_cancel must be callable or None, not %s",
                     Py_TYPE(*on_cancel)->tp_name);
        return -1;
    }
    return 0;
}

/* Lease ----------------------------------------------------------------------------------- */

static PyObject *
lease_value(Lease *self, void *Py_UNUSED(closure))
{
    PyObject *value = NULL, *view = NULL;
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    if (self->link.next) {
        value = Py_NewRef(OR_NONE(self->gate->value));
        view = Py_XNewRef(self->view);
    }
    Py_END_CRITICAL_SECTION();
    if (value == NULL) {
        return POLICY(self->gate, "_lapsed", NULL);
    }
    if (view != NULL) {
        Py_SETREF(value, PyObject_CallOneArg(view, (PyObject *)self));
        Py_DECREF(view);
    }
    return value;
}

static PyObject *
lease_enter(Lease *self)
{
    PyThreadState *state = PyThreadState_Get();
    PyObject *task, *value = NULL;
    int slow = 0;
    if (find_task(state, &task) == 0) {
        Py_BEGIN_CRITICAL_SECTION(self->gate);
        if (self->link.next) {
            PyObject *former = self->task;
            self->task = task, task = former;
            self->thread = state->id;
            self->ident = state->thread_id;
            slow = self->gate->slow;
        }
        Py_END_CRITICAL_SECTION();
        Py_XDECREF(task);
        if (!slow || status_of(POLICY(self->gate, "_entering", "(O)", self)) == 0) {
            value = lease_value(self, NULL);
        }
    }
    if (value == NULL) {
        release(self, 0);
    }
    return value;
}

static PyObject *
lease_release(Lease *self, PyObject *Py_UNUSED(ignored))
{
    return release(self, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
lease_cancel(Lease *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *hook;
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    hook = flag(self);
    Py_END_CRITICAL_SECTION();
    return hook ? POLICY(self->gate, "_fire", "([N])", hook) : Py_NewRef(Py_None);
}

static PyObject *
lease_branch(Lease *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *on_cancel;
    int handoff;
    if (lease_options("branch", args, count, keywords, &on_cancel, &handoff) < 0) {
        return NULL;
    }
    return POLICY(self->gate, "_branch", "OOi", self, on_cancel, handoff);
}

static PyObject *
lease_held(Lease *self, void *Py_UNUSED(closure))
{
    int held;
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    held = self->link.next != NULL;
    Py_END_CRITICAL_SECTION();
    return PyBool_FromLong(held);
}

static PyObject *
lease_get(Lease *self, void *offset)
{
    PyObject *object;
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    object = Py_NewRef(OR_NONE(*(PyObject **)((char *)self + (size_t)offset)));
    Py_END_CRITICAL_SECTION();
    return object;
}

static int
lease_set(Lease *self, PyObject *object, void *offset)
{
    PyObject **field = (PyObject **)((char *)self + (size_t)offset), *former = NULL;
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    if (self->link.next) {
        former = *field;
        *field = object == Py_None ? NULL : Py_XNewRef(object);
    }
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(former);
    return 0;
}

/* Hides `attached`, or the collector would finalize those objects while the lease is still held. */
static int
lease_traverse(Lease *self, visitproc visit, void *arg)
{
    PyObject *fields[] = {(PyObject *)self->gate, self->handle, self->hook, self->task,
                          self->ticket,           self->note,   self->view};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_VISIT(fields[i]);
    }
    return 0;
}

/* Only the collector calls this. The lease ends later, in `lease_clear`: by then every finalizer
 * has run, and none has brought the lease back to life. */
static void
lease_finalize(Lease *self)
{
    Py_BEGIN_CRITICAL_SECTION(self->gate);
    self->garbage = 1;
    Py_END_CRITICAL_SECTION();
}

static int
lease_clear(Lease *self)
{
    release(self, 1);
    Py_CLEAR(self->note);
    return 0;
}

static void
lease_dealloc(Lease *self)
{
    PyObject_GC_UnTrack(self);
    /* Read with no lock: a neighbour may change link.next, but never to or from NULL. */
    if (self->link.next || self->handle || self->hook || self->task || self->note) {
        lease_clear(self);
    }
    Py_DECREF(self->gate);
    recycle(self->garbage ? NULL : &spare_leases, self); /* a finalizer runs once per address */
}

#define FIELD(name) {"_" #name, (getter)lease_get, (setter)lease_set, NULL, (void *)offsetof(Lease, name)}

static PyMethodDef lease_methods[] = {
    {"release", METHOD(lease_release), METH_NOARGS, "End the lease. A second call does nothing."},
    {"cancel", METHOD(lease_cancel), METH_NOARGS, "Ask this call to stop."},
    {"branch", METHOD(lease_branch), METH_FASTCALL | METH_KEYWORDS,
     "branch($self, /, *, on_cancel=None, handoff=False)\n--\n\n"
     "Take a further lease for the same call, even if close has begun."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyGetSetDef lease_getset[] = {
    {"value", (getter)lease_value, NULL, "The resource, until the lease is released.", NULL},
    {"_held", (getter)lease_held, NULL, NULL, NULL},
    FIELD(handle), FIELD(ticket), FIELD(note), FIELD(view),
    {0},
};

static PyMemberDef lease_members[] = {
    {"cancelled", T_BOOL, offsetof(Lease, cancelled), READONLY, "Whether it was asked to stop."},
    {0},
};

static PyTypeObject LeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard.Lease",
    .tp_doc = "A call in flight. The resource is not destroyed until the lease is released.",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = (traverseproc)lease_traverse,
    .tp_finalize = (destructor)lease_finalize,
    .tp_clear = (inquiry)lease_clear,
    .tp_dealloc = (destructor)lease_dealloc,
    .tp_methods = lease_methods,
    .tp_getset = lease_getset,
    .tp_members = lease_members,
};

/* Method ---------------------------------------------------------------------------------- */

static PyObject *
method_call(Method *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Lease *lease = self->lease;
    if (lease == NULL && count > 0 && Py_IS_TYPE(args[0], &LeaseType)) {
        lease = (Lease *)args[0], count--;
    }
    if (lease == NULL || keywords != NULL || count != 3 * self->is_exit) {
        return PyErr_Format(PyExc_TypeError, "wrong arguments for Lease.%s",
                            self->is_exit ? "__exit__" : "__enter__");
    }
    if (!self->is_exit) {
        return lease_enter(lease);
    }
    return leave(lease) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
method_new(Lease *lease, int is_exit)
{
    Method *self = allocate(&spare_methods, &MethodType);
    if (self != NULL) {
        self->vectorcall = (vectorcallfunc)method_call;
        self->lease = (Lease *)Py_XNewRef((PyObject *)lease);
        self->is_exit = is_exit;
        PyObject_GC_Track(self);
    }
    return (PyObject *)self;
}

static PyObject *
method_get(Method *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    int binds = self->lease == NULL && instance && Py_IS_TYPE(instance, &LeaseType);
    return binds ? method_new((Lease *)instance, self->is_exit) : Py_NewRef(self);
}

static int
method_traverse(Method *self, visitproc visit, void *arg)
{
    Py_VISIT(self->lease);
    return 0;
}

static void
method_dealloc(Method *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->lease);
    recycle(&spare_methods, self);
}

static PyTypeObject MethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Method",
    .tp_basicsize = sizeof(Method),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Method, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = (descrgetfunc)method_get,
    .tp_traverse = (traverseproc)method_traverse,
    .tp_dealloc = (destructor)method_dealloc,
};

/* Gate ------------------------------------------------------------------------------------ */

static PyObject *
gate_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Gate *self = (Gate *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->ring = (Link){&self->ring, &self->ring};
        self->value = PyTuple_GET_SIZE(args) ? Py_NewRef(PyTuple_GET_ITEM(args, 0)) : NULL;
    }
    return (PyObject *)self;
}

static PyObject *
gate_close(Gate *self, PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_CRITICAL_SECTION(self);
    self->closed = 1;
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static PyObject *
gate_admit(Gate *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "admit() takes 3 arguments");
    }
    int handoff = PyObject_IsTrue(args[2]);
    return handoff < 0 ? NULL : tracked(admit(self, args[0], args[1], handoff, 1));
}

typedef struct {
    PyObject *hook, *task, *note;
    uint64_t thread;
    unsigned long ident;
    int is_call;
} Seen;

/* Copies the ring first, since building the list can run the collector, which can change it. */
static PyObject *
survey(Gate *self, int cancel)
{
    Seen *seen;
    Py_ssize_t count = 0;
    Py_BEGIN_CRITICAL_SECTION(self);
    seen = PyMem_New(Seen, self->busy);
    if (seen != NULL) {
        EACH_LINK(at, self) {
            Lease *lease = LEASE_AT(at);
            seen[count++] = (Seen){
                cancel ? flag(lease) : NULL,
                lease->garbage ? NULL : Py_XNewRef(lease->task),
                lease->garbage ? NULL : Py_XNewRef(lease->note),
                lease->thread, lease->ident, IS_CALL(lease),
            };
        }
    }
    Py_END_CRITICAL_SECTION();

    PyObject *list = seen ? PyList_New(0) : PyErr_NoMemory();
    uint64_t me = PyThreadState_Get()->id;
    for (Py_ssize_t i = 0; i < count; i++) {
        Seen *one = &seen[i];
        PyObject *item = one->hook;
        if (list && !cancel) {
            item = Py_BuildValue(
                "NOOOO", one->thread ? PyLong_FromUnsignedLong(one->ident) : Py_NewRef(Py_None),
                OR_NONE(one->task), one->thread == me ? Py_True : Py_False,
                one->is_call ? Py_True : Py_False, OR_NONE(one->note));
        }
        if (list && (item ? PyList_Append(list, item) < 0 : !cancel)) {
            Py_CLEAR(list);
        }
        Py_XDECREF(item);
        Py_XDECREF(one->task);
        Py_XDECREF(one->note);
    }
    PyMem_Free(seen);
    return list;
}

static PyObject *
gate_holders(Gate *self, PyObject *Py_UNUSED(ignored))
{
    return survey(self, 0);
}

static PyObject *
gate_cancel(Gate *self, PyObject *Py_UNUSED(ignored))
{
    return survey(self, 1);
}

/* Leases may share a list: whichever of them are left are all current, so it is exact. */
static PyObject *
gate_attach(Gate *self, PyObject *kept)
{
    PyObject *fresh = Py_BuildValue("[O]", kept);
    int failed = fresh == NULL;
    Py_BEGIN_CRITICAL_SECTION(self);
    EACH_LINK(at, self) {
        Lease *lease = LEASE_AT(at);
        if (lease->attached == NULL) {
            lease->attached = Py_XNewRef(fresh);
        }
        else if (!failed) {
            failed = PyList_Append(lease->attached, kept) < 0;
        }
    }
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(fresh);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *
gate_forget_others(Gate *self, PyObject *Py_UNUSED(ignored))
{
    uint64_t me = PyThreadState_Get()->id;
    Py_BEGIN_CRITICAL_SECTION(self);
    for (Link *at = self->ring.next, *next; at != &self->ring; at = next) {
        next = at->next;
        if (LEASE_AT(at)->thread != me) {
            unlink_lease(LEASE_AT(at));
        }
    }
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

static int
gate_set_slow(Gate *self, PyObject *slow, void *Py_UNUSED(closure))
{
    Py_BEGIN_CRITICAL_SECTION(self);
    self->slow = slow == Py_True;
    Py_END_CRITICAL_SECTION();
    return 0;
}

/* The core settles its races by the order of these reads, so they take the section too. */
#define GATE_GETTER(name, convert)                                                                \
    static PyObject *gate_##name(Gate *self, void *Py_UNUSED(closure))                            \
    {                                                                                             \
        Py_ssize_t value;                                                                         \
        Py_BEGIN_CRITICAL_SECTION(self);                                                          \
        value = self->name;                                                                       \
        Py_END_CRITICAL_SECTION();                                                                \
        return convert(value);                                                                    \
    }
GATE_GETTER(busy, PyLong_FromSsize_t)
GATE_GETTER(closed, PyBool_FromLong)
GATE_GETTER(slow, PyBool_FromLong)

static int
gate_traverse(Gate *self, visitproc visit, void *arg)
{
    Py_VISIT(self->value);
    return 0;
}

static int
gate_clear(Gate *self)
{
    Py_CLEAR(self->value);
    return 0;
}

static void
gate_dealloc(Gate *self)
{
    PyObject_GC_UnTrack(self);
    gate_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef gate_methods[] = {
    {"close", METHOD(gate_close), METH_NOARGS, NULL},
    {"admit", METHOD(gate_admit), METH_FASTCALL, NULL},
    {"holders", METHOD(gate_holders), METH_NOARGS, NULL},
    {"cancel", METHOD(gate_cancel), METH_NOARGS, NULL},
    {"attach", METHOD(gate_attach), METH_O, NULL},
    {"forget_others", METHOD(gate_forget_others), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef gate_getset[] = {
    {"busy", (getter)gate_busy, NULL, NULL, NULL},
    {"closed", (getter)gate_closed, NULL, NULL, NULL},
    {"slow", (getter)gate_slow, (setter)gate_set_slow, NULL, NULL},
    {0},
};

static PyMemberDef gate_members[] = {{"value", T_OBJECT, offsetof(Gate, value), 0, NULL}, {0}};

static PyTypeObject GateType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Gate",
    .tp_basicsize = sizeof(Gate),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = gate_new,
    .tp_traverse = (traverseproc)gate_traverse,
    .tp_clear = (inquiry)gate_clear,
    .tp_dealloc = (destructor)gate_dealloc,
    .tp_methods = gate_methods,
    .tp_getset = gate_getset,
    .tp_members = gate_members,
};

/* Entrance -------------------------------------------------------------------------------- */

static Gate *
gate_of(Entrance *self)
{
    if (self->gate == NULL) {
        PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute '_node'",
                     Py_TYPE(self)->tp_name);
    }
    return self->gate;
}

static PyObject *
entrance_lease(Entrance *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *on_cancel;
    int handoff;
    if (!gate_of(self) || lease_options("lease", args, count, keywords, &on_cancel, &handoff) < 0) {
        return NULL;
    }
    Lease *lease = admit(self->gate, (PyObject *)self, on_cancel, handoff, 0);
    if (lease != NULL || PyErr_Occurred()) {
        return tracked(lease);
    }
    return POLICY(self->gate, "_lease_slowly", "OOi", self, on_cancel, handoff);
}

static PyObject *
entrance_get_node(Entrance *self, void *Py_UNUSED(closure))
{
    return Py_XNewRef((PyObject *)gate_of(self));
}

/* Set once, before another thread can see the handle; so it is read with no lock. */
static int
entrance_set_node(Entrance *self, PyObject *gate, void *Py_UNUSED(closure))
{
    if (self->gate != NULL || gate == NULL || !PyObject_TypeCheck(gate, &GateType)) {
        PyErr_SetString(PyExc_TypeError, "a handle cannot be initialised twice");
        return -1;
    }
    self->gate = (Gate *)Py_NewRef(gate);
    return 0;
}

/* There is no tp_clear: clearing the gate's own fields breaks any cycle through here. */
static int
entrance_traverse(Entrance *self, visitproc visit, void *arg)
{
    Py_VISIT(self->gate);
    return 0;
}

static void
entrance_dealloc(Entrance *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->gate);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef entrance_methods[] = {
    {"lease", METHOD(entrance_lease), METH_FASTCALL | METH_KEYWORDS,
     "lease($self, /, *, on_cancel=None, handoff=False)\n--\n\nBegin a call, or raise ClosedError."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyGetSetDef entrance_getset[] = {
    {"_node", (getter)entrance_get_node, (setter)entrance_set_node, NULL, NULL},
    {0},
};

static PyTypeObject EntranceType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Entrance",
    .tp_basicsize = sizeof(Entrance),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)entrance_traverse,
    .tp_dealloc = (destructor)entrance_dealloc,
    .tp_methods = entrance_methods,
    .tp_getset = entrance_getset,
};

/* Guard ----------------------------------------------------------------------------------- */

#define MOST_ARGUMENTS 24

/* The twin of `find_handle` in the core. Stores a new reference or NULL. */
static int
find_handle(PyObject *object, PyObject **handle)
{
    *handle = NULL;
    if (PyLong_CheckExact(object) || object == Py_None || PyBytes_CheckExact(object) ||
        PyFloat_CheckExact(object)) {
        return 0;
    }
    if (PyObject_TypeCheck(object, &EntranceType)) {
        *handle = Py_NewRef(object);
        return 0;
    }
    if (strncmp(Py_TYPE(object)->tp_name, "_cffi_backend.", 14) == 0) {
        return 0;
    }
    if (PyObject_GetOptionalAttr(object, handle_name, handle) < 0) {
        return -1;
    }
    if (*handle && !PyObject_TypeCheck(*handle, &EntranceType)) {
        Py_CLEAR(*handle);
    }
    return 0;
}

static PyObject *
guard_call(Guard *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count), taken = 0;
    PyObject *values[MOST_ARGUMENTS + 1], *result = NULL;
    Lease *leases[MOST_ARGUMENTS + 1];
    int slow = keywords != NULL || count > MOST_ARGUMENTS;

    for (Py_ssize_t i = 0; !slow && i <= count; i++) {
        PyObject *handle;
        values[i] = i ? args[i - 1] : self->first;
        if (find_handle(values[i], &handle) < 0) {
            goto done;
        }
        if (handle == NULL) {
            continue;
        }
        Gate *gate = gate_of((Entrance *)handle);
        Lease *lease = gate ? admit(gate, handle, Py_None, 0, 0) : NULL;
        Py_DECREF(handle);
        if (lease != NULL) {
            leases[taken++] = lease;
            values[i] = OR_NONE(gate->value); /* borrowed: it stays while the lease does */
        }
        else if (PyErr_Occurred()) {
            goto done;
        }
        else {
            slow = 1;
        }
    }
    if (!slow) {
        size_t offered = count | PY_VECTORCALL_ARGUMENTS_OFFSET;
        result = PyObject_Vectorcall(self->function, values + 1, offered, NULL);
    }
done:
    while (taken > 0) {
        if (leave(leases[--taken]) < 0) {
            Py_CLEAR(result);
        }
        Py_DECREF(leases[taken]);
    }
    if (slow && !PyErr_Occurred()) {
        return PyObject_Vectorcall(self->slowly, args, flagged_count, keywords);
    }
    return result;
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
    {"_first", T_OBJECT, offsetof(Guard, first), READONLY, NULL},
    {0},
};

static PyGetSetDef guard_getset[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

static PyTypeObject GuardType = {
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

/* Module ---------------------------------------------------------------------------------- */

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "lifeguard._gate._c", .m_size = -1};

PyMODINIT_FUNC
PyInit__c(void)
{
    PyObject *twin = PyImport_ImportModule("lifeguard._gate._python");
    current_task = twin ? PyObject_GetAttrString(twin, "current_task") : NULL;
    Py_XDECREF(twin);
    if (!current_task || !(handle_name = PyUnicode_InternFromString("handle")) ||
        !(asyncio_name = PyUnicode_InternFromString("_asyncio")) ||
        !(on_cancel_name = PyUnicode_InternFromString("on_cancel")) ||
        !(handoff_name = PyUnicode_InternFromString("handoff"))) {
        return NULL;
    }
    if (PyType_Ready(&MethodType) < 0 || PyType_Ready(&LeaseType) < 0) {
        return NULL;
    }
    PyObject *methods =
        Py_BuildValue("{sNsN}", "__enter__", method_new(NULL, 0), "__exit__", method_new(NULL, 1));
    int status = methods ? PyDict_Update(LeaseType.tp_dict, methods) : -1;
    Py_XDECREF(methods);
    if (status < 0) {
        return NULL;
    }
    PyType_Modified(&LeaseType);

    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&GateType, &LeaseType, &EntranceType, &GuardType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++) {
        if (PyModule_AddType(module, types[i]) < 0) {
            Py_CLEAR(module);
        }
    }
#ifdef Py_GIL_DISABLED
    if (module != NULL) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
