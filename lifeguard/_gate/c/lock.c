/* The part of a Lock or Limit that is a `with` block. Ctrl-C cannot leave one held. */

#include "gate.h"

static PyObject *
lock_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    static Py_ssize_t serials;
    Lock *self = (Lock *)type->tp_alloc(type, 0);
    if (self == NULL || (self->blocks = PyList_New(0)) == NULL) {
        Py_XDECREF(self);
        return NULL;
    }
    self->places = 1;
    Transition transition = begin(NULL);
    current_lock(self)->serial = ++serials;
    end(&transition);
    return (PyObject *)self;
}

static int
lock_init(Lock *self, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *places;
    int reentrant;
    if (!PyArg_ParseTuple(args, "O!p", &PyLong_Type, &places, &reentrant)) {
        return -1;
    }
    self->places = PyNumber_AsSsize_t(places, NULL); /* or the most that fits */
    self->reentrant = (char)reentrant;
    return 0;
}

static PyObject *
lock_enter(Lock *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *holder = current_holder();
    Lease *turn = holder ? new_lease(NULL, ROLE_PIN, self, NULL, holder) : NULL;
    if (turn == NULL) {
        return NULL;
    }
    PyObject_GC_Track(turn);
    Transition transition = begin(NULL);
    admit(&transition, turn, 1);
    int in_line = turn->place == IN_LINE;
    int status = in_line ? 0 : PyList_Append(self->blocks, (PyObject *)turn);
    end(&transition);

    if (in_line && (status = status_of(POLICY("entered", "(O)", turn))) == 0) {
        transition = begin(NULL);
        status = PyList_Append(self->blocks, (PyObject *)turn);
        end(&transition);
    }
    if (status < 0) {
        release(turn, 0);
    }
    Py_DECREF(turn);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* The index of the block to end, or -1. */
static Py_ssize_t
choose_block(Lock *self, PyObject *me)
{
    Py_ssize_t last = PyList_GET_SIZE(self->blocks) - 1, on_this_thread = -1;
    for (Py_ssize_t i = last; i >= 0; i--) {
        PyObject *holder = ((Lease *)PyList_GET_ITEM(self->blocks, i))->holder;
        if (self->reentrant ? is_this_thread(holder) : shares_stack(holder, me)) {
            return i;
        }
        if (on_this_thread < 0 && is_this_thread(holder)) {
            on_this_thread = i;
        }
    }
    return on_this_thread >= 0 || self->reentrant ? on_this_thread : last;
}

static PyObject *
lock_exit(Lock *self, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count))
{
    /* Finding the holder may run Python code. If that is interrupted, a block still ends. */
    PyObject *me = self->reentrant ? NULL : current_holder();
    int interrupted = me == NULL && !self->reentrant;
    Error interrupt = interrupted ? set_aside() : (Error){NULL, NULL, NULL};
    Lease *turn = NULL;
    Transition transition = begin(NULL);
    Py_ssize_t at = choose_block(self, me);
    if (at >= 0) {
        turn = (Lease *)Py_NewRef(PyList_GET_ITEM(self->blocks, at));
        PySequence_DelItem(self->blocks, at);
    }
    end(&transition);

    int status = turn ? release(turn, 0) : -1;
    if (turn == NULL) {
        PyErr_SetString(PyExc_RuntimeError,
                        "a lock's `with` block must end on the thread where it began");
    }
    Py_XDECREF(turn);
    Py_XDECREF(me);
    if (interrupted) {
        bring_back(interrupt);
    }
    return status < 0 || interrupted ? NULL : Py_NewRef(Py_None);
}

static PyObject *
lock_holders(Lock *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *found = PyList_New(0);
    int status = found ? 0 : -1;
    Transition transition = begin(NULL);
    current_lock(self);
    EACH(at, &self->granted) {
        PyObject *holder = ITEM(Lease, in_lock, at)->holder;
        status = status < 0 ? status : PyList_Append(found, OR_NONE(holder));
    }
    end(&transition);
    if (status < 0) {
        Py_CLEAR(found);
    }
    return found;
}

PyObject *
places_if_full(Lock *lock)
{
    PyObject *places = PyList_New(0), *place = NULL;
    if (current_lock(lock)->taken < lock->places) {
        return places;
    }
    EACH(at, &lock->granted) {
        Lease *lease = ITEM(Lease, in_lock, at);
        if (lease->place == OWN_PLACE) {
            Py_XSETREF(place, PyList_New(0));
            append(&places, place);
        }
        append_hold(&place, lease);
        if (place == NULL) {
            Py_CLEAR(places);
        }
    }
    Py_XDECREF(place);
    return places;
}

static PyObject *
lock_places_if_full(Lock *self, PyObject *Py_UNUSED(ignored))
{
    Transition transition = begin(NULL);
    PyObject *places = places_if_full(self);
    end(&transition);
    return places;
}

static PyObject *
lock_waiting(Lock *self, void *Py_UNUSED(closure))
{
    Py_ssize_t count = 0;
    Transition transition = begin(NULL);
    current_lock(self);
    EACH(at, &self->queue) {
        count++;
    }
    end(&transition);
    return PyLong_FromSsize_t(count);
}

static int
lock_traverse(Lock *self, visitproc visit, void *arg)
{
    Py_VISIT(self->blocks);
    return 0;
}

static void
lock_dealloc(Lock *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->blocks);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef lock_methods[] = {
    {"__enter__", METHOD(lock_enter), METH_NOARGS, "__enter__($self, /)\n--\n\n"},
    {"__exit__", METHOD(lock_exit), METH_FASTCALL, "__exit__($self, /, *exc_info)\n--\n\n"},
    {"_places_if_full", METHOD(lock_places_if_full), METH_NOARGS, NULL},
    {"_holders", METHOD(lock_holders), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef lock_getset[] = {{"_waiting", (getter)lock_waiting, NULL, NULL, NULL}, {0}};

static PyMemberDef lock_members[] = {
    {"_places", T_PYSSIZET, offsetof(Lock, places), READONLY, NULL},
    {"_reentrant", T_BOOL, offsetof(Lock, reentrant), READONLY, NULL},
    {"_serial", T_PYSSIZET, offsetof(Lock, serial), READONLY, NULL},
    {0},
};

PyTypeObject LockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "lifeguard._gate.BaseLock",
    .tp_basicsize = sizeof(Lock),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = lock_new,
    .tp_init = (initproc)lock_init,
    .tp_traverse = (traverseproc)lock_traverse,
    .tp_dealloc = (destructor)lock_dealloc,
    .tp_methods = lock_methods,
    .tp_getset = lock_getset,
    .tp_members = lock_members,
};
