/* The transitions of nodes and edges. */

#include "gate.h"

#define DESTRUCTORS_STACK 40

#if PY_VERSION_HEX < 0x030C0000
#define STACK_LEFT(state) ((state)->recursion_remaining)
#else
#define STACK_LEFT(state) ((state)->py_recursion_remaining)
#endif

/* It owns a reference to each node, which the collector cannot see and finalization never drops. */
static Link registry = {&registry, &registry};

static Edge *
new_edge(Node *from, PyObject *to)
{
    Edge *edge = PyMem_New(Edge, 1);
    if (edge == NULL) {
        return (Edge *)PyErr_NoMemory();
    }
    *edge = (Edge){{NULL, NULL}, from, (Node *)Py_NewRef(to), NULL, NULL};
    return edge;
}

/* Make an edge the newest of a list of needs. */
static void
push_need(Edge **needs, Edge *edge)
{
    if ((edge->older = *needs) != NULL) {
        edge->older->source = &edge->older;
    }
    edge->source = needs;
    *needs = edge;
}

/* Take an edge from `node` to `old` out of its needs. It is in two lists, which are searched by
 * turns, so that it costs as much as the shorter. */
static Edge *
pop_need(Node *node, Node *old)
{
    Edge *need = node->needs, *found = NULL;
    for (Link *at = old->dependants.next; !found && need && at != &old->dependants; at = at->next) {
        Edge *dependant = ITEM(Edge, link, at);
        if (need->to == old) {
            found = need;
        }
        else if (dependant->from == node && dependant != node->owner) {
            found = dependant;
        }
        need = need->older;
    }
    if (found != NULL) {
        if ((*found->source = found->older) != NULL) {
            found->older->source = found->source;
        }
        found->older = NULL;
    }
    return found;
}

static int
check_nodes(PyObject *nodes)
{
    int is_sound = PyTuple_CheckExact(nodes) || PyList_CheckExact(nodes);
    for (Py_ssize_t i = 0; is_sound && i < PySequence_Fast_GET_SIZE(nodes); i++) {
        is_sound = PyObject_TypeCheck(PySequence_Fast_GET_ITEM(nodes, i), &NodeType);
    }
    if (!is_sound) {
        PyErr_SetString(PyExc_TypeError, "not a tuple or list of nodes");
    }
    return is_sound ? 0 : -1;
}

static Node *
first_closed(PyObject *owner, PyObject *others)
{
    if (owner != Py_None && current((Node *)owner)->state != OPEN) {
        return (Node *)owner;
    }
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(others); i++) {
        Node *other = current((Node *)PySequence_Fast_GET_ITEM(others, i));
        if (other->state != OPEN) {
            return other;
        }
    }
    return NULL;
}

static PyObject *
link_node(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("NOnOO", args, count) < 0 || check_nodes(args[3]) < 0 ||
        (args[4] != Py_None && check_nodes(args[4]) < 0)) {
        return NULL;
    }
    Node *node = (Node *)args[0];
    Handle *handle = (Handle *)args[1];
    PyObject *owner = args[2], *needs = args[3], *check = args[4];
    if (!PyObject_TypeCheck(handle, &HandleType) || handle->node || node->registered.next) {
        return PyErr_Format(PyExc_TypeError, "a handle cannot be initialised twice");
    }
    Edge *owner_edge = NULL, *need_edges = NULL;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(needs); i++) {
        Edge *edge = new_edge(node, PySequence_Fast_GET_ITEM(needs, i));
        if (edge == NULL) {
            free_edges(need_edges);
            return NULL;
        }
        push_need(&need_edges, edge);
    }
    if (owner != Py_None && !(owner_edge = new_edge(node, owner))) {
        free_edges(need_edges);
        return NULL;
    }

    Transition transition = begin(NULL);
    Node *closed = check == Py_None ? first_closed(owner, needs) : first_closed(Py_None, check);
    if (closed == NULL) {
        if (check != Py_None && !PySequence_Fast_GET_SIZE(check) && first_closed(owner, needs)) {
            node->state = CLOSED;
        }
        node->owner = owner_edge;
        if ((node->needs = need_edges) != NULL) {
            need_edges->source = &node->needs;
        }
        EACH_EDGE(edge, node) {
            ring_append(&edge->to->dependants, &edge->link);
        }
        ring_append(&registry, &((Node *)Py_NewRef(node))->registered);
        if (owner_edge != NULL) {
            node->off_loop |= owner_edge->to->off_loop;
            node->handle = owner_edge->to->keeps_alive ? Py_NewRef(handle) : NULL;
        }
        handle->node = (Node *)Py_NewRef(node);
    }
    end(&transition);

    if (closed != NULL) {
        free_edges(owner_edge);
        free_edges(need_edges);
    }
    return Py_NewRef(OR_NONE(closed));
}

/* Append a node to a list of those that have been seen, unless it has. */
static int
visit(PyObject *list, Node *node)
{
    if (node->seen) {
        return 0;
    }
    node->seen = PyList_Append(list, (PyObject *)node) == 0;
    return node->seen ? 0 : -1;
}

static void
forget_seen(PyObject *list)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        ((Node *)PyList_GET_ITEM(list, i))->seen = 0;
    }
}

enum { ABOVE, BELOW };

/* The searches below try each of two ways with a budget of edges, which grows until one suffices. */
#define EACH_BUDGET(budget) for (size_t budget = 16;; budget *= 4)

/* Visit a node and all that is above or below it. Returns 1, or 0 if the budget ran out, or -1. */
static int
reach(PyObject *found, Node *start, int direction, size_t budget)
{
    int status = visit(found, start);
    for (Py_ssize_t i = 0; status == 0 && i < PyList_GET_SIZE(found); i++) {
        Node *each = (Node *)PyList_GET_ITEM(found, i);
        if (direction == ABOVE) {
            EACH_EDGE(edge, each) {
                if (budget-- == 0) {
                    return 0;
                }
                status |= visit(found, edge->to);
            }
        }
        else {
            EACH(at, &each->dependants) {
                if (budget-- == 0) {
                    return 0;
                }
                status |= visit(found, ITEM(Edge, link, at)->from);
            }
        }
    }
    return status < 0 ? -1 : 1;
}

/* Out of memory, the answer is yes, which is the safe one for both callers. */
static int
depends_on(Node *node, Node *target)
{
    if (node == target || ring_is_empty(&target->dependants)) {
        return node == target;
    }
    EACH_BUDGET(budget) {
        for (int direction = ABOVE; direction <= BELOW; direction++) {
            PyObject *found = PyList_New(0);
            Node *start = direction == ABOVE ? node : target;
            int status = found ? reach(found, start, direction, budget) : -1;
            int is_found = status < 0 || (node->seen && target->seen);
            if (found != NULL) {
                forget_seen(found);
                Py_DECREF(found);
            }
            PyErr_Clear();
            if (is_found || status == 1) {
                return is_found;
            }
        }
    }
}

static PyObject *
relink(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("NnnOO", args, count) < 0) {
        return NULL;
    }
    Node *node = (Node *)args[0], *old = (Node *)OR_NULL(args[1]), *new = (Node *)OR_NULL(args[2]);
    long kind = PyLong_AsLong(args[3]), answer = RELINKED;
    Edge *added = NULL, *removed = NULL;
    PyObject *destroy = NULL, *handle = NULL;
    if (PyErr_Occurred() || (new != NULL && !(added = new_edge(node, args[2])))) {
        return NULL;
    }

    Transition transition = begin(NULL);
    if (current(node)->state > CLOSED || !is_usable(node) ||
        (new && current(new)->state > (kind == NEED_EVEN_IF_CLOSED ? CLOSED : OPEN))) {
        answer = REFUSED;
    }
    else if (new != NULL && depends_on(new, node)) {
        answer = CYCLE;
    }
    else if (kind == NEED || kind == NEED_EVEN_IF_CLOSED) {
        removed = old ? pop_need(node, old) : NULL;
        if (added != NULL) {
            push_need(&node->needs, added);
        }
    }
    else {
        if (kind == TRANSFER && node->skip != INHERITED) {
            destroy = node->destroy;
            node->destroy = Py_XNewRef(OR_NULL(args[4]));
            node->skip = TRANSFERRED;
        }
        removed = node->owner;
        handle = node->handle;
        node->owner = added;
        node->handle = NULL;
        node->off_loop |= new != NULL && new->off_loop;
    }
    if (removed != NULL) {
        ring_remove(&removed->link);
    }
    if (answer == RELINKED && added != NULL) {
        ring_append(&new->dependants, &added->link);
    }
    end(&transition);

    free_edges(answer == RELINKED ? removed : added);
    Py_XDECREF(destroy);
    Py_XDECREF(handle);
    return PyLong_FromLong(answer);
}

static void
close_node(Transition *transition, Node *node)
{
    if (current(node)->state == OPEN) {
        node->state = CLOSED;
        take_waiters(transition, &node->waiters);
    }
    /* A lease that is only in line frees no place, so turning it away admits no other. */
    if (node->lock != NULL) {
        EACH(at, &node->leases) {
            if (ITEM(Lease, on_node, at)->state == WAITING) {
                end_lease(transition, ITEM(Lease, on_node, at), 0);
            }
        }
    }
}

static int
by_age(const void *one, const void *other)
{
    return (*(Node *const *)one)->serial < (*(Node *const *)other)->serial ? -1 : 1;
}

static int
has_calls(Node *node)
{
    EACH(at, &node->leases) {
        if (ITEM(Lease, on_node, at)->role == ROLE_CALL) {
            return 1;
        }
    }
    return 0;
}

static PyObject *
mark(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *found;
    if (check_arguments("OO", args, count) < 0 || check_nodes(args[0]) < 0 ||
        (found = PyList_New(0)) == NULL) {
        return NULL;
    }
    int status = 0, in_order = 1;
    long how_far = PyLong_AsLong(args[1]);
    Py_ssize_t previous = 0;

    Transition transition = begin(NULL);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(args[0]); i++) {
        status |= visit(found, (Node *)PySequence_Fast_GET_ITEM(args[0], i));
    }
    for (Py_ssize_t i = 0; status == 0 && i < PyList_GET_SIZE(found); i++) {
        Node *node = (Node *)PyList_GET_ITEM(found, i);
        close_node(&transition, node);
        in_order &= previous < node->serial;
        previous = node->serial;
        if (how_far == OWNED || (how_far == GRACEFUL && !(node->retires && has_calls(node)))) {
            EACH(at, &node->dependants) {
                Edge *edge = ITEM(Edge, link, at);
                status |= edge == edge->from->owner ? visit(found, edge->from) : 0;
            }
        }
    }
    forget_seen(found);
    end(&transition);

    if (!in_order) {
        qsort(&PyList_GET_ITEM(found, 0), PyList_GET_SIZE(found), sizeof(Node *), by_age);
    }
    if ((call_waiters(&transition, WAKE_HERE) | status) < 0) {
        Py_CLEAR(found);
    }
    return found;
}

static PyObject *
obstacle(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("N", args, count) < 0) {
        return NULL;
    }
    Transition transition = begin(NULL);
    Node *node = current((Node *)args[0]);
    int reason = node->state == DESTROYING                        ? CLAIMED
                 : node->count > 0                                ? LEASED
                 : node->state == DONE || node->skip == ABANDONED ? GONE
                 : !ring_is_empty(&node->dependants)              ? NEEDED
                                                                  : READY;
    PyObject *leases = PyList_New(0);
    EACH(at, &node->leases) {
        if (ITEM(Lease, on_node, at)->state == HELD) {
            append_hold(&leases, ITEM(Lease, on_node, at));
        }
    }
    PyObject *places =
        node->lock && node->state == CLOSED ? places_if_full(node->lock) : PyList_New(0);
    end(&transition);
    return Py_BuildValue("iNN", reason, leases, places);
}

/* Returns the destructor to call, if any, through `destructor`. */
static int
claim(Node *node, Lease *lease, PyObject **destructor)
{
    Transition transition = begin(NULL);
    int is_ready = current(node)->state == CLOSED && node->skip != ABANDONED &&
                   ring_is_empty(&node->dependants) && node->count == 0 &&
                   (!lease->lock || current_lock(lease->lock)->taken < lease->lock->places);
    if (is_ready) {
        node->state = DESTROYING;
        lease->generation = generation;
        ring_append(&node->leases, &lease->on_node);
        hold(lease);
        if (lease->lock != NULL) {
            grant(NULL, lease, NULL);
        }
        *destructor = node->skip == INHERITED ? NULL : node->destroy;
    }
    end(&transition);
    return is_ready;
}

/* Freeing a value may be part of destroying it, so that comes while the edges still hold. */
static void
let_go_of_value(Node *node)
{
    PyObject *value = NULL, *destructor = NULL;
    Transition transition = begin(node);
    if (current(node)->skip != INHERITED) {
        value = node->value, destructor = node->destroy;
        node->value = node->destroy = NULL;
    }
    end(&transition);
    Py_XDECREF(value);
    Py_XDECREF(destructor);
}

/* Returns whether the node is DONE, or -1. */
static int
finish(Node *node, Lease *lease, int claimed)
{
    PyObject *garbage[4] = {NULL};
    Transition transition = begin(NULL);
    current(node);
    if (claimed) {
        node->state = ENDING;
    }
    int was_done = node->state == DONE, is_done = node->state == ENDING && node->count == 0;
    if (is_done) {
        EACH_EDGE(edge, node) {
            ring_remove(&edge->link);
        }
        node->state = DONE;
    }
    if (is_done && node->skip != INHERITED) {
        PyObject **fields[] = {&node->options, &node->handle, &node->kept};
        for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++) {
            garbage[i] = *fields[i];
            *fields[i] = NULL;
        }
        node->options = Py_NewRef(plain_options);
        ring_remove(&node->registered);
        garbage[3] = (PyObject *)node;
    }
    end_lease(&transition, lease, 0);
    if (claimed || is_done) {
        take_waiters(&transition, &node->waiters);
    }
    end(&transition);

    for (size_t i = 0; i < Py_ARRAY_LENGTH(garbage); i++) {
        Py_XDECREF(garbage[i]);
    }
    return call_waiters(&transition, WAKE_HERE) < 0 ? -1 : was_done || is_done;
}

static int
report(Node *node, PyObject *failures)
{
    Error error = set_aside();
    PyErr_NormalizeException(&error.type, &error.value, &error.traceback);
    if (error.traceback != NULL) {
        PyException_SetTraceback(error.value, error.traceback);
    }
    int status = status_of(POLICY("failed", "OOO", node, error.value, failures));
    Py_XDECREF(error.type);
    Py_XDECREF(error.value);
    Py_XDECREF(error.traceback);
    return status;
}

/* Returns whether the node is DONE, or -1. */
static int
destroy_node(Node *node, PyObject *failures, Lock *lock)
{
    PyObject *context, *destructor = NULL;
    if (STACK_LEFT(PyThreadState_Get()) < DESTRUCTORS_STACK) {
        PyErr_SetString(PyExc_RecursionError, "too little stack is left to run a destructor");
        return -1;
    }
    PyObject *holder = current_holder();
    Lease *lease = holder ? new_lease(node, ROLE_CLEANUP, lock, NULL, holder) : NULL;
    if (lease == NULL || (context = context_apart()) == NULL) {
        Py_XDECREF(lease);
        return -1;
    }
    int status = hold_ctrl_c(), is_holding = status > 0;
    int claimed = status >= 0 && claim(node, lease, &destructor);
    /* Once claimed, the destructor and the value change only on this thread. */
    if (destructor != NULL && call_apart(context, holder, destructor, node->value) < 0) {
        status = report(node, failures);
    }
    if (claimed) {
        let_go_of_value(node);
    }
    if (is_holding) {
        release_ctrl_c();
    }
    int is_done = finish(node, lease, claimed);
    lease->finished = lease->kept == NULL;
    Py_DECREF(lease);
    Py_DECREF(context);
    return status < 0 ? -1 : is_done;
}

static PyObject *
destroy(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("NOO", args, count) < 0) {
        return NULL;
    }
    Node *node = (Node *)args[0];
    int is_done = destroy_node(node, args[1], args[2] == Py_True ? node->lock : NULL);
    return is_done < 0 ? NULL : PyBool_FromLong(is_done);
}

static Node *
last_of(PyObject *list)
{
    Py_ssize_t size = PyList_GET_SIZE(list);
    return size ? (Node *)PyList_GET_ITEM(list, size - 1) : NULL;
}

/* Move the newest freed node to the queue, unless one there is newer. Its repeats are dropped. */
static int
promote(PyObject *queue, PyObject *freed)
{
    while (PyList_GET_SIZE(freed) > 0) {
        Node *newest = (Node *)PyList_GET_ITEM(freed, 0), *last = last_of(queue);
        if (last != NULL && last->serial > newest->serial) {
            break;
        }
        if ((last != newest && PyList_Append(queue, (PyObject *)newest) < 0) ||
            status_of(PyObject_CallOneArg(heap_pop, freed)) < 0) {
            return -1;
        }
    }
    return 0;
}

/* The edges of a node that is DONE no longer change. */
static int
push_freed(PyObject *freed, Node *node)
{
    EACH_EDGE(edge, node) {
        Transition transition = begin(NULL);
        int is_due = is_freed(edge->to);
        end(&transition);
        PyObject *args[] = {freed, (PyObject *)edge->to};
        if (is_due && status_of(PyObject_Vectorcall(heap_push, args, 2, NULL)) < 0) {
            return -1;
        }
    }
    return 0;
}

/* Only the caller changes the lists, so they stay as they are while a destructor runs. They hold
 * only nodes, which is not checked: a sweep may come back once for each of them. */
static PyObject *
sweep(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("OOOO", args, count) < 0) {
        return NULL;
    }
    PyObject *queue = args[0], *freed = args[1], *done = OR_NULL(args[2]);
    if (!PyList_Check(queue) || !PyList_Check(freed)) {
        return PyErr_Format(PyExc_TypeError, "not lists of nodes");
    }
    Node *node;
    while (promote(queue, freed) == 0 && (node = last_of(queue)) != NULL) {
        Transition transition = begin(node);
        int is_done = node->state == DONE, is_simple = !node->dispatched && !node->off_loop;
        end(&transition);
        if (!is_done && (!is_simple || destroy_node(node, args[3], node->lock) <= 0)) {
            break;
        }
        if (push_freed(freed, node) < 0 || (done && PyList_Append(done, (PyObject *)node) < 0)) {
            break;
        }
        if (PyList_SetSlice(queue, PyList_GET_SIZE(queue) - 1, PY_SSIZE_T_MAX, NULL) < 0) {
            break;
        }
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int
is_leased_elsewhere(Node *node, PyObject *me)
{
    EACH(at, &node->leases) {
        Lease *lease = ITEM(Lease, on_node, at);
        if (lease->state == HELD && !shares_stack(lease->holder, me)) {
            return 1;
        }
    }
    return 0;
}

/* It may have two edges to the resource: as its share, and as its child. */
static int
is_only_dependant(Node *node, Node *resource)
{
    EACH(at, &resource->dependants) {
        if (ITEM(Edge, link, at)->from != node) {
            return 0;
        }
    }
    return 1;
}

static PyObject *
detach(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *me, *former = NULL;
    if (check_arguments("NNO", args, count) < 0 || (me = current_holder()) == NULL) {
        return NULL;
    }
    Node *node = (Node *)args[0], *resource = (Node *)args[1];

    Transition transition = begin(NULL);
    current(resource);
    int is_alone = current(node)->state == OPEN && ring_is_empty(&node->dependants) &&
                   (resource == node ||
                    (resource->state != OPEN && is_only_dependant(node, resource))) &&
                   !is_leased_elsewhere(node, me) && !is_leased_elsewhere(resource, me);
    if (is_alone) {
        if (resource->skip != INHERITED) {
            former = resource->destroy;
            resource->destroy = Py_XNewRef(OR_NULL(args[2]));
            resource->skip = DETACHED;
        }
        close_node(&transition, node);
    }
    end(&transition);

    Py_DECREF(me);
    Py_XDECREF(former);
    return call_waiters(&transition, WAKE_HERE) < 0 ? NULL : PyBool_FromLong(is_alone);
}

static PyObject *
abandon(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("N", args, count) < 0) {
        return NULL;
    }
    Node *node = (Node *)args[0];
    Transition transition = begin(node);
    if (current(node)->state <= CLOSED && (node->skip == 0 || node->skip == TRANSFERRED)) {
        node->skip = ABANDONED;
    }
    end(&transition);
    Py_RETURN_NONE;
}

static int
is_in_use(Node *node)
{
    return current(node)->count > 0 || (node->state == DESTROYING && !ring_is_empty(&node->leases));
}

static int
leave_with(Node *node, PyObject *old)
{
    if (!is_in_use(node)) {
        return 0;
    }
    Link *at = node->leases.previous;
    while (ITEM(Lease, on_node, at)->kept == NULL && at->previous != &node->leases) {
        at = at->previous;
    }
    PyObject *older = NULL;
    for (; at != &node->leases; at = at->next) {
        Lease *lease = ITEM(Lease, on_node, at);
        if (lease->kept == NULL) {
            PyObject *kept = PyList_New(0);
            if (kept == NULL || (older != NULL && PyList_Append(older, kept) < 0)) {
                Py_XDECREF(kept);
                return -1;
            }
            lease->kept = kept;
        }
        older = lease->kept;
    }
    return PyList_Append(older, old);
}

#define EACH_HELD(at)                                                                             \
    for (size_t ring = 0; ring <= STRIPES; ring++)                                                \
    EACH(at, ring < STRIPES ? &stripes[ring].leases : &acting_leases)

/* These two return 1, or 0 if that way is over the budget, or -1. */
static int
leave_by_dependants(Node *node, PyObject *old, size_t budget)
{
    PyObject *found = PyList_New(0);
    if (found == NULL) {
        return -1;
    }
    int status = reach(found, node, BELOW, budget);
    forget_seen(found);
    for (Py_ssize_t i = 0; status == 1 && i < PyList_GET_SIZE(found); i++) {
        status |= leave_with((Node *)PyList_GET_ITEM(found, i), old);
    }
    Py_DECREF(found);
    return status;
}

static int
leave_by_leases(Node *node, PyObject *old, size_t budget)
{
    EACH_HELD(at) {
        if (budget-- == 0) {
            return 0;
        }
    }
    EACH_HELD(at) {
        Node *leased = ITEM(Lease, in_process, at)->node;
        if (leased && depends_on(leased, node) && leave_with(leased, old) < 0) {
            return -1;
        }
    }
    return 1;
}

static int
leave_with_leases(Node *node, PyObject *old)
{
    EACH_BUDGET(budget) {
        int status = leave_by_dependants(node, old, budget);
        if (status != 0 || (status = leave_by_leases(node, old, budget)) != 0) {
            return status;
        }
    }
}

static PyObject *
replace(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("NOO", args, count) < 0) {
        return NULL;
    }
    Node *node = (Node *)args[0];
    PyObject *cell = args[1], *old = NULL;
    if (!PyList_CheckExact(cell) || PyList_GET_SIZE(cell) != 1) {
        return PyErr_Format(PyExc_TypeError, "not a list of one");
    }
    int status = 0;

    Transition transition = begin(NULL);
    int in_time = current(node)->state <= CLOSED && is_usable(node);
    if (in_time) {
        old = PyList_GET_ITEM(cell, 0);
        status = old == Py_None ? 0 : leave_with_leases(node, old);
        PyList_SET_ITEM(cell, 0, Py_NewRef(args[2]));
    }
    end(&transition);

    if (status < 0) { /* a lease may still reach the old object, so that is leaked */
        return NULL;
    }
    Py_XDECREF(old);
    return PyBool_FromLong(in_time);
}

static PyObject *
nodes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *found = PyList_New(0);
    int status = found ? 0 : -1;
    Transition transition = begin(NULL);
    EACH(at, &registry) {
        Node *node = ITEM(Node, registered, at);
        if (status == 0 && node->state != DONE &&
            (node->reuse || (node->generation == generation && node->skip != INHERITED))) {
            status = PyList_Append(found, (PyObject *)node);
        }
    }
    end(&transition);
    if (status < 0) {
        Py_CLEAR(found);
    }
    return found;
}

PyMethodDef graph_functions[] = {
    {"abandon", METHOD(abandon), METH_FASTCALL, NULL},
    {"destroy", METHOD(destroy), METH_FASTCALL, NULL},
    {"detach", METHOD(detach), METH_FASTCALL, NULL},
    {"link", METHOD(link_node), METH_FASTCALL, NULL},
    {"mark", METHOD(mark), METH_FASTCALL, NULL},
    {"nodes", METHOD(nodes), METH_NOARGS, NULL},
    {"obstacle", METHOD(obstacle), METH_FASTCALL, NULL},
    {"relink", METHOD(relink), METH_FASTCALL, NULL},
    {"replace", METHOD(replace), METH_FASTCALL, NULL},
    {"sweep", METHOD(sweep), METH_FASTCALL, NULL},
    {0},
};
