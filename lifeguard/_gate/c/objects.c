/* What users hold: leases and handles. Ctrl-C cannot split any of these methods. */

#include "gate.h"

int audited;

/* `__enter__` or `__exit__` of a lease; with no lease, the descriptor on the class. A `with` block
 * makes two, and as ordinary bound methods they would be half of its cost. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Lease *lease;
    int is_exit;
} Method;

static PyTypeObject MethodType;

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

/* Taking and ending leases ------------------------------------------------------------------ */

/* Takes the reference to `holder`. The caller tracks the lease if Python code will see it. */
Lease *
new_lease(Node *node, int role, Lock *lock, PyObject *handle, PyObject *holder)
{
    Lease *lease = allocate(&spare_leases, &LeaseType);
    if (lease == NULL) {
        Py_XDECREF(holder);
        return NULL;
    }
    lease->node = (Node *)Py_XNewRef((PyObject *)node);
    lease->lock = (Lock *)Py_XNewRef((PyObject *)lock);
    lease->handle = Py_XNewRef(handle);
    lease->holder = holder;
    lease->on_node.next = lease->in_process.next = lease->in_lock.next = NULL;
    lease->on_cancel = lease->hook = lease->view = lease->note = lease->kept = NULL;
    lease->waiters = lease->weak_references = NULL;
    lease->call = lease->generation = 0;
    lease->role = (char)role;
    lease->state = WAITING;
    lease->place = NO_PLACE;
    lease->counts = lease->cancelled = lease->by_task = lease->is_leader = 0;
    lease->garbage = lease->finished = lease->is_entered = 0;
    lease->is_bound = role != ROLE_CALL;
    return lease;
}

static Lease *
new_tracked_lease(Node *node, int role, Lock *lock, PyObject *handle, PyObject *on_cancel,
                  int handoff)
{
    PyObject *holder = handoff ? NULL : current_holder();
    Lease *lease = handoff || holder ? new_lease(node, role, lock, handle, holder) : NULL;
    if (lease != NULL) {
        lease->on_cancel = Py_XNewRef(on_cancel);
        PyObject_GC_Track(lease);
    }
    return lease;
}

/* The lock is kept until a running hook has ended, or that could interrupt the next call. */
static int
disarm(Lease *lease, PyObject *hook, int dropped, Transition *earlier)
{
    PyObject *args[] = {hook, dropped ? Py_False : Py_True};
    int status = Py_IsFinalizing() ? 0 : call_whole(policy_disarm, args, 2);
    Transition transition = begin(NULL);
    leave_lock(earlier, lease);
    end(&transition);
    return status;
}

/* Leaves an error that was already set in place, unless it raises one of its own. */
int
release(Lease *lease, int dropped)
{
    Transition transition = begin_for(lease);
    PyObject *hook = Py_XNewRef(lease->hook);
    PyObject *garbage[] = {lease->on_cancel, lease->view, lease->kept, lease->handle};
    lease->on_cancel = lease->view = lease->kept = lease->handle = NULL;
    end_lease(&transition, lease, hook != NULL);
    lease->finished = 1;
    end(&transition);

    int status = 0;
    if (hook != NULL) {
        status = disarm(lease, hook, dropped, &transition);
        Py_DECREF(hook);
    }
    if (transition.waiters != NULL) {
        int how = lease->role == ROLE_CALLBACK ? WAKE_ASIDE : dropped ? WAKE_AS_COLLECTOR : WAKE_HERE;
        status |= call_waiters(&transition, how);
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(garbage); i++) {
        Py_XDECREF(garbage[i]);
    }
    return status;
}

/* Release on leaving a `with` block or a guarded call. */
int
leave_block(Lease *lease)
{
    if (release(lease, 0) < 0) {
        return -1;
    }
    if (!lease->cancelled || Py_IsFinalizing()) { /* no longer written, once released */
        return 0;
    }
    Error earlier = set_aside();
    int status = status_of(POLICY("cut_off", NULL));
    bring_back(earlier);
    return status;
}

static PyObject *
give_up(Lease *lease)
{
    release(lease, 0);
    Py_DECREF(lease);
    return NULL;
}

/* Takes the reference to a new lease, and returns the lease to use. */
static PyObject *
announce(Lease *lease, PyObject *on_cancel, int is_unusual)
{
    if (on_cancel != NULL && !is_unusual && lease->role == ROLE_CALL) {
        PyObject *current;
        if (PyContextVar_Get(canceller, NULL, &current) < 0) {
            return give_up(lease);
        }
        int status = current == Py_None ? 0
                                        : status_of(PyObject_CallMethodOneArg(current, cover_name,
                                                                              (PyObject *)lease));
        Py_DECREF(current);
        if (status < 0) {
            return give_up(lease);
        }
    }
    if (!is_unusual) {
        return (PyObject *)lease;
    }
    PyObject *result = POLICY("admitted", "OO", lease, OR_NONE(on_cancel));
    if (result == NULL) {
        return give_up(lease);
    }
    Py_DECREF(lease);
    return result;
}

/* The usual hooks are known to be sound without asking the policy. */
static int
check_hook(PyObject *hook)
{
    const int runs_later = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
    PyObject *function = PyMethod_Check(hook) ? PyMethod_GET_FUNCTION(hook) : hook;
    int is_usual = PyFunction_Check(function)
                       ? !(((PyCodeObject *)PyFunction_GET_CODE(function))->co_flags & runs_later)
                       : PyCFunction_Check(function);
    return is_usual ? 0 : status_of(POLICY("check_hook", "(O)", hook));
}

/* Parse `(*, on_cancel=None, handoff=False)`. */
static int
lease_options(const char *name, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
              PyObject **on_cancel, int *handoff)
{
    *on_cancel = NULL, *handoff = 0;
    if (count > 0) {
        PyErr_Format(PyExc_TypeError, "%s() takes no positional arguments", name);
        return -1;
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *key = PyTuple_GET_ITEM(keywords, i);
        if (key != handoff_name &&
            (key == on_cancel_name || PyUnicode_Compare(key, on_cancel_name) == 0)) {
            *on_cancel = OR_NULL(args[i]);
        }
        else if (key != handoff_name && PyUnicode_Compare(key, handoff_name) != 0) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", name, key);
            return -1;
        }
        else if ((*handoff = PyObject_IsTrue(args[i])) < 0) {
            return -1;
        }
    }
    return *on_cancel == NULL ? 0 : check_hook(*on_cancel);
}

/* Lease ------------------------------------------------------------------------------------- */

static PyObject *
lease_value(Lease *self, void *Py_UNUSED(closure))
{
    Node *node = self->node;
    PyObject *value = NULL, *view = NULL;
    if (node == NULL) {
        Py_RETURN_NONE;
    }
    Transition transition = begin(node);
    if (is_usable(current(node)) && self->state == HELD) {
        value = Py_NewRef(OR_NONE(node->value));
        view = Py_XNewRef(self->view);
    }
    end(&transition);
    if (value == NULL) {
        return POLICY("lapsed", "(O)", node);
    }
    if (view != NULL) {
        PyObject *arguments[] = {value, (PyObject *)self};
        Py_SETREF(value, PyObject_Vectorcall(view, arguments, 2, NULL));
        Py_DECREF(view);
    }
    return value;
}

static PyObject *
lease_enter(Lease *self)
{
    PyObject *holder = current_holder(), *value = NULL;
    if (holder != NULL) {
        Transition transition = begin_for(self);
        if (self->is_entered && self->state == HELD && self->generation == generation) {
            end(&transition);
            Py_DECREF(holder);
            return POLICY("entered_twice", "(O)", OR_NONE(self->node));
        }
        PyObject *former = enter(&transition, self, holder);
        int is_unusual = self->place == IN_LINE || (self->node != NULL && self->node->tracked);
        end(&transition);
        Py_XDECREF(former);
        if ((transition.waiters == NULL || call_waiters(&transition, WAKE_HERE) == 0) &&
            (!is_unusual || status_of(POLICY("entered", "(O)", self)) == 0)) {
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
    return POLICY("cancel", "(O)", self);
}

static PyObject *
lease_branch(Lease *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *on_cancel;
    int handoff;
    if (lease_options("branch", args, count, keywords, &on_cancel, &handoff) < 0) {
        return NULL;
    }
    if (self->node == NULL) {
        return PyErr_Format(PyExc_TypeError, "this lease is on no handle");
    }
    Lease *lease = new_tracked_lease(self->node, self->role, self->lock, NULL, on_cancel, handoff);
    if (lease == NULL) {
        return NULL;
    }
    Transition transition = begin_for(lease);
    int admitted = branch(lease, self), cancelled = self->cancelled;
    int is_unusual = audited || self->node->tracked;
    lease->handle = Py_XNewRef(self->handle);
    end(&transition);

    if (!admitted) {
        give_up(lease);
        return POLICY("lapsed", "(O)", self->node);
    }
    PyObject *result = announce(lease, on_cancel, is_unusual);
    if (result != NULL && cancelled && status_of(POLICY("cancel", "(O)", result)) < 0) {
        return give_up((Lease *)result);
    }
    return result;
}

static PyObject *
lease_lead(Lease *self, PyObject *view)
{
    Transition transition = begin_for(self);
    if (self->state == HELD && !self->is_leader) {
        self->call = ++stripe_of(self->node)->calls;
        self->is_leader = 1;
        self->view = Py_XNewRef(OR_NULL(view));
    }
    end(&transition);
    return Py_NewRef(self);
}

static PyObject *
lease_set_note(Lease *self, PyObject *note)
{
    Transition transition = begin_for(self);
    PyObject *former = self->note;
    self->note = Py_NewRef(note);
    end(&transition);
    Py_XDECREF(former);
    Py_RETURN_NONE;
}

#define GETTER(name, expression)                                                                  \
    static PyObject *get_##name(Lease *self, void *Py_UNUSED(closure))                            \
    {                                                                                             \
        Transition transition = begin_for(self);                                                  \
        PyObject *result = (expression);                                                          \
        end(&transition);                                                                         \
        if (call_waiters(&transition, WAKE_HERE) < 0) {                                           \
            Py_CLEAR(result);                                                                     \
        }                                                                                         \
        return result;                                                                            \
    }

GETTER(cancelled, PyBool_FromLong(self->cancelled))
GETTER(held, PyBool_FromLong(self->state == HELD))
GETTER(holder, Py_NewRef(OR_NONE(self->holder)))
GETTER(in_line, PyBool_FromLong(is_in_line(&transition, self)))
GETTER(is_leader, PyBool_FromLong(self->is_leader))

/* The rest is hidden from the collector, which would otherwise finalize the kept objects while the
 * lease is still held, and clear a holder, note or waiter that the gate may yet hand out. */
static int
lease_traverse(Lease *self, visitproc visit, void *arg)
{
    PyObject *fields[] = {(PyObject *)self->node, (PyObject *)self->lock, self->handle,
                          self->on_cancel,        self->hook,             self->view};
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
    Transition transition = begin_for(self);
    self->garbage = 1;
    end(&transition);
}

static int
lease_clear(Lease *self)
{
    Error earlier = set_aside();
    if (release(self, 1) < 0) {
        PyErr_WriteUnraisable((PyObject *)self->node);
    }
    bring_back(earlier);
    return 0;
}

static void
lease_dealloc(Lease *self)
{
    PyObject_GC_UnTrack(self);
    if (self->weak_references != NULL) {
        PyObject_ClearWeakRefs((PyObject *)self);
    }
    if (!self->finished) {
        lease_clear(self);
    }
    PyObject *fields[] = {self->hook,    self->holder,           self->note,
                          self->waiters, (PyObject *)self->lock, (PyObject *)self->node};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_XDECREF(fields[i]);
    }
    recycle(self->garbage ? NULL : &spare_leases, self); /* a finalizer runs once per address */
}

static PyMethodDef lease_methods[] = {
    {"release", METHOD(lease_release), METH_NOARGS,
     "release($self, /)\n--\n\nEnd the lease. A second call does nothing."},
    {"cancel", METHOD(lease_cancel), METH_NOARGS, "cancel($self, /)\n--\n\nAsk this call to stop."},
    {"branch", METHOD(lease_branch), METH_FASTCALL | METH_KEYWORDS,
     "branch($self, /, *, on_cancel=None, handoff=False)\n--\n\n"
     "Take a further lease for the same call, even if close has begun."},
    {"_lead", METHOD(lease_lead), METH_O, NULL},
    {"_set_note", METHOD(lease_set_note), METH_O, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyGetSetDef lease_getset[] = {
    {"value", (getter)lease_value, NULL, "The resource, until the lease is released.", NULL},
    {"cancelled", (getter)get_cancelled, NULL, "Whether this call was asked to stop.", NULL},
    {"_held", (getter)get_held, NULL, NULL, NULL},
    {"_holder", (getter)get_holder, NULL, NULL, NULL},
    {"_in_line", (getter)get_in_line, NULL, NULL, NULL},
    {"_is_leader", (getter)get_is_leader, NULL, NULL, NULL},
    {0},
};

static PyMemberDef lease_members[] = {
    {"_node", T_OBJECT, offsetof(Lease, node), READONLY, NULL},
    {"_lock", T_OBJECT, offsetof(Lease, lock), READONLY, NULL},
    {"_role", T_BYTE, offsetof(Lease, role), READONLY, NULL},
    {0},
};

PyTypeObject LeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard.Lease",
    .tp_doc = "A call in flight. The resource is not destroyed until the lease is released.",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_weaklistoffset = offsetof(Lease, weak_references),
    .tp_traverse = (traverseproc)lease_traverse,
    .tp_finalize = (destructor)lease_finalize,
    .tp_clear = (inquiry)lease_clear,
    .tp_dealloc = (destructor)lease_dealloc,
    .tp_methods = lease_methods,
    .tp_getset = lease_getset,
    .tp_members = lease_members,
};

/* Method ------------------------------------------------------------------------------------ */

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
    return leave_block(lease) < 0 ? NULL : Py_NewRef(Py_None);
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

int
start_objects(void)
{
    if (PyType_Ready(&MethodType) < 0 || PyType_Ready(&LeaseType) < 0) {
        return -1;
    }
    PyObject *methods =
        Py_BuildValue("{sNsN}", "__enter__", method_new(NULL, 0), "__exit__", method_new(NULL, 1));
    int status = methods ? PyDict_Update(LeaseType.tp_dict, methods) : -1;
    Py_XDECREF(methods);
    PyType_Modified(&LeaseType);
    return status;
}

/* Handle ------------------------------------------------------------------------------------ */

Node *
node_of(Handle *handle)
{
    if (handle->node == NULL) {
        PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute '_node'",
                     Py_TYPE(handle)->tp_name);
    }
    return handle->node;
}

static PyObject *
handle_lease(Handle *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *on_cancel;
    int handoff;
    Node *node = node_of(self);
    if (node == NULL || lease_options("lease", args, count, keywords, &on_cancel, &handoff) < 0) {
        return NULL;
    }
    Lease *lease =
        new_tracked_lease(node, ROLE_CALL, node->lock, (PyObject *)self, on_cancel, handoff);
    if (lease == NULL) {
        return NULL;
    }
    Transition transition = begin_for(lease);
    int admitted = admit(&transition, lease, !handoff);
    int is_unusual = lease->place == IN_LINE || node->tracked || audited;
    end(&transition);

    if (admitted) {
        return announce(lease, on_cancel, is_unusual);
    }
    give_up(lease);
    return POLICY("refused", "OO", self, handoff ? Py_True : Py_False);
}

/* There is no tp_clear: a node that refers to its handle is in the registry, and so not garbage. */
static int
handle_traverse(Handle *self, visitproc visit, void *arg)
{
    Py_VISIT(self->node);
    return 0;
}

static void
handle_dealloc(Handle *self)
{
    Node *node = self->node;
    PyObject_GC_UnTrack(self);
    if (self->weak_references != NULL) {
        PyObject_ClearWeakRefs((PyObject *)self);
    }
    Py_TYPE(self)->tp_free(self);
    if (node == NULL) {
        return;
    }
    Transition transition = begin(node);
    int is_open = current(node)->state == OPEN;
    /* This cannot be the handle, which is gone. It is whatever the core wants freed only now: no
     * weak reference will do, since the collector clears those before it runs finalizers. */
    PyObject *parting = node->skip == INHERITED ? NULL : node->handle;
    node->handle = parting ? NULL : node->handle;
    end(&transition);
    Py_XDECREF(parting);
    if (is_open && !Py_IsFinalizing()) {
        Error earlier = set_aside();
        if (call_whole(policy_dropped, (PyObject **)&node, 1) < 0) {
            PyErr_WriteUnraisable((PyObject *)node);
        }
        bring_back(earlier);
    }
    Py_DECREF(node);
}

static PyMethodDef handle_methods[] = {
    {"lease", METHOD(handle_lease), METH_FASTCALL | METH_KEYWORDS,
     "lease($self, /, *, on_cancel=None, handoff=False)\n--\n\nBegin a call, or raise ClosedError."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyMemberDef handle_members[] = {
    {"_node", T_OBJECT_EX, offsetof(Handle, node), READONLY, NULL},
    {0},
};

PyTypeObject HandleType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.BaseHandle",
    .tp_basicsize = sizeof(Handle),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_weaklistoffset = offsetof(Handle, weak_references),
    .tp_new = PyType_GenericNew,
    .tp_traverse = (traverseproc)handle_traverse,
    .tp_dealloc = (destructor)handle_dealloc,
    .tp_methods = handle_methods,
    .tp_members = handle_members,
};

/* Functions --------------------------------------------------------------------------------- */

static PyObject *
admit_lease(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *given[6] = {NULL};
    for (Py_ssize_t i = 0; i < count && i < 6; i++) {
        given[i] = OR_NULL(args[i]);
    }
    if (check_arguments("nO", args, count > 2 && count <= 6 ? 2 : count) < 0) {
        return NULL;
    }
    if (given[2] != NULL && !PyObject_TypeCheck(given[2], &LockType)) {
        return PyErr_Format(PyExc_TypeError, "not a lock");
    }
    int role = (int)PyLong_AsLong(args[1]), handoff = given[5] == Py_True;
    Lease *lease = role < 0 ? NULL
                            : new_tracked_lease((Node *)given[0], role, (Lock *)given[2], given[3],
                                                given[4], handoff);
    if (lease == NULL) {
        return NULL;
    }
    Transition transition = begin_for(lease);
    int admitted = admit(&transition, lease, !handoff || lease->node == NULL);
    end(&transition);
    if (admitted) {
        return (PyObject *)lease;
    }
    give_up(lease);
    Py_RETURN_NONE;
}

static PyObject *
audit(PyObject *Py_UNUSED(module), PyObject *on)
{
    Transition transition = begin(NULL);
    audited = on == Py_True;
    end(&transition);
    Py_RETURN_NONE;
}

PyMethodDef object_functions[] = {
    {"admit", METHOD(admit_lease), METH_FASTCALL, NULL},
    {"audit", METHOD(audit), METH_O, NULL},
    {0},
};
