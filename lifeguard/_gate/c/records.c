/* The node, and what the core may read of it. */

#include "gate.h"

void
inherit_node(Node *node)
{
    if (node->state != DONE) {
        node->forked = node->state == OPEN || (node->forked && !node->reuse);
        node->skip = INHERITED;
        node->state = node->state == OPEN && node->reuse ? OPEN : CLOSED;
    }
    ring_clear(&node->leases);
    node->count = 0;
    node->waiters = NULL; /* the parent's, and never freed */
    node->generation = generation;
}

void
free_edges(Edge *edge)
{
    while (edge != NULL) {
        Edge *older = edge->older;
        Py_DECREF(edge->to);
        PyMem_Free(edge);
        edge = older;
    }
}

static PyObject *
node_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    static Py_ssize_t serials;
    if (check_arguments("OOOO", &PyTuple_GET_ITEM(args, 0), PyTuple_GET_SIZE(args)) < 0) {
        return NULL;
    }
    Node *self = (Node *)type->tp_alloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    ring_clear(&self->leases);
    ring_clear(&self->dependants);
    self->value = Py_NewRef(PyTuple_GET_ITEM(args, 0));
    self->destroy = Py_XNewRef(OR_NULL(PyTuple_GET_ITEM(args, 1)));
    self->label = Py_NewRef(PyTuple_GET_ITEM(args, 2));
    self->options = Py_NewRef(PyTuple_GET_ITEM(args, 3));
    self->generation = generation;
    Transition transition = begin(self); /* its serial is still 0, so always the same stripe */
    self->serial = ++serials;
    end(&transition);
    return (PyObject *)self;
}

static int
node_traverse(Node *self, visitproc visit, void *arg)
{
    PyObject *fields[] = {self->value, self->destroy, self->label,   self->options, self->trace,
                          self->kept,  self->handle,  self->waiters, (PyObject *)self->lock};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_VISIT(fields[i]);
    }
    EACH_EDGE(edge, self) {
        Py_VISIT(edge->to);
    }
    return 0;
}

/* The registry keeps a node until it is DONE, so this is one that is, or was never linked. There is
 * no tp_clear: a cycle through a node also goes through a container that has one. */
static void
node_dealloc(Node *self)
{
    PyObject_GC_UnTrack(self);
    PyObject *fields[] = {self->value, self->destroy, self->label,   self->options, self->trace,
                          self->kept,  self->handle,  self->waiters, (PyObject *)self->lock};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
        Py_XDECREF(fields[i]);
    }
    free_edges(self->owner);
    free_edges(self->needs);
    Py_TYPE(self)->tp_free(self);
}

#define GETTER(name, expression)                                                                  \
    static PyObject *get_##name(Node *self, void *closure)                                        \
    {                                                                                             \
        Transition transition = begin(self);                                                      \
        current(self);                                                                            \
        PyObject *result = (expression);                                                          \
        end(&transition);                                                                         \
        return (void)closure, result;                                                             \
    }
#define AT(type, offset) (*(type *)((char *)self + (size_t)(offset)))

GETTER(object, Py_NewRef(OR_NONE(AT(PyObject *, closure))))
GETTER(number, PyLong_FromLong(AT(char, closure)))
GETTER(flag, PyBool_FromLong(AT(char, closure)))
GETTER(closed, PyBool_FromLong(self->state != OPEN))
GETTER(busy, PyBool_FromLong(self->count > 0))
GETTER(has_dependants, PyBool_FromLong(!ring_is_empty(&self->dependants)))
GETTER(owner, Py_NewRef(self->owner ? (PyObject *)self->owner->to : Py_None))

static int
set_object(Node *self, PyObject *object, void *offset)
{
    if (offset == (void *)offsetof(Node, lock) && object != Py_None &&
        !(object && PyObject_TypeCheck(object, &LockType))) {
        PyErr_SetString(PyExc_TypeError, "not a lock");
        return -1;
    }
    Transition transition = begin(self);
    PyObject *former = AT(PyObject *, offset);
    AT(PyObject *, offset) = Py_XNewRef(OR_NULL(object));
    end(&transition);
    Py_XDECREF(former);
    return 0;
}

static int
set_flag(Node *self, PyObject *flag, void *offset)
{
    Transition transition = begin(self);
    AT(char, offset) = flag == Py_True;
    end(&transition);
    return 0;
}

static PyObject *
get_kept(Node *self, void *Py_UNUSED(closure))
{
    Transition transition = begin(NULL);
    if (self->kept == NULL) {
        self->kept = PyDict_New();
    }
    PyObject *kept = Py_XNewRef(self->kept);
    end(&transition);
    return kept;
}

static PyObject *
get_needs(Node *self, void *Py_UNUSED(closure))
{
    Transition transition = begin(NULL);
    Py_ssize_t count = 0;
    for (Edge *edge = self->needs; edge != NULL; edge = edge->older) {
        count++;
    }
    PyObject *needs = PyTuple_New(count);
    for (Edge *edge = self->needs; needs != NULL && edge != NULL; edge = edge->older) {
        PyTuple_SET_ITEM(needs, --count, Py_NewRef(edge->to));
    }
    end(&transition);
    return needs;
}

/* The items are all alive elsewhere, so dropping the list frees none of them. */
void
append(PyObject **list, PyObject *item)
{
    if (*list != NULL && (item == NULL || PyList_Append(*list, item) < 0)) {
        Py_CLEAR(*list);
    }
}

void
append_hold(PyObject **list, Lease *lease)
{
    PyObject *hold = PyTuple_Pack(2, OR_NONE(lease->holder), lease->is_bound ? Py_True : Py_False);
    append(list, hold);
    Py_XDECREF(hold);
}

static PyObject *
node_dependants(Node *self, PyObject *Py_UNUSED(ignored))
{
    Transition transition = begin(NULL);
    PyObject *found = PyList_New(0);
    EACH(at, &self->dependants) {
        Node *dependant = ITEM(Edge, link, at)->from;
        if (!dependant->seen) {
            dependant->seen = 1;
            append(&found, (PyObject *)dependant);
        }
    }
    EACH(at, &self->dependants) {
        ITEM(Edge, link, at)->from->seen = 0;
    }
    end(&transition);
    return found;
}

static PyObject *
node_compare(Node *self, PyObject *other, int operation)
{
    if (operation != Py_LT || !PyObject_TypeCheck(other, &NodeType)) {
        Py_RETURN_NOTIMPLEMENTED;
    }
    return PyBool_FromLong(self->serial > ((Node *)other)->serial);
}

static Py_hash_t
node_hash(Node *self)
{
    return self->serial;
}

static PyObject *
node_leases(Node *self, PyObject *Py_UNUSED(ignored))
{
    Transition transition = begin(NULL);
    PyObject *found = PyList_New(0);
    current(self);
    EACH(at, &self->leases) {
        Lease *lease = ITEM(Lease, on_node, at);
        if (lease->state == HELD && found != NULL) {
            PyObject *info =
                Py_BuildValue("OiO", OR_NONE(lease->holder), lease->role, OR_NONE(lease->note));
            append(&found, info);
            Py_XDECREF(info);
        }
    }
    end(&transition);
    return found;
}

#define FIELD(name, get, set) {#name, (getter)get, (setter)set, NULL, (void *)offsetof(Node, name)}
#define DERIVED(name) {#name, (getter)get_##name, NULL, NULL, NULL}

static PyGetSetDef node_getset[] = {
    FIELD(value, get_object, NULL),
    FIELD(destroy, get_object, NULL),
    FIELD(lock, get_object, set_object),
    FIELD(label, get_object, set_object),
    FIELD(options, get_object, set_object),
    FIELD(trace, get_object, set_object),
    FIELD(handle, get_object, set_object),
    FIELD(reuse, get_flag, set_flag),
    FIELD(tracked, get_flag, set_flag),
    FIELD(keeps_alive, get_flag, set_flag),
    FIELD(off_loop, get_flag, set_flag),
    FIELD(dispatched, get_flag, set_flag),
    FIELD(retires, get_flag, set_flag),
    FIELD(promised, get_flag, set_flag),
    FIELD(forked, get_flag, NULL),
    FIELD(state, get_number, NULL),
    FIELD(skip, get_number, NULL),
    DERIVED(closed),
    DERIVED(busy),
    DERIVED(has_dependants),
    DERIVED(owner),
    DERIVED(needs),
    DERIVED(kept),
    {0},
};

static PyMemberDef node_members[] = {
    {"serial", T_PYSSIZET, offsetof(Node, serial), READONLY, NULL},
    {0},
};

static PyMethodDef node_methods[] = {
    {"dependants", METHOD(node_dependants), METH_NOARGS, NULL},
    {"leases", METHOD(node_leases), METH_NOARGS, NULL},
    {0},
};

PyTypeObject NodeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.Node",
    .tp_basicsize = sizeof(Node),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = node_new,
    .tp_richcompare = (richcmpfunc)node_compare,
    .tp_hash = (hashfunc)node_hash,
    .tp_traverse = (traverseproc)node_traverse,
    .tp_dealloc = (destructor)node_dealloc,
    .tp_methods = node_methods,
    .tp_getset = node_getset,
    .tp_members = node_members,
};
