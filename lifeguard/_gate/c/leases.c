/* The transitions of leases and locks. An inherited lease is in no ring, whatever its links say. */

#include "gate.h"

static int
would_starve_close(Node *node, Lease *callback)
{
    if (node->state != CLOSED || node->count == 0 || !ring_is_empty(&node->dependants)) {
        return 0;
    }
    EACH(at, &node->leases) {
        Lease *other = ITEM(Lease, on_node, at);
        if (other->role != ROLE_CALLBACK || shares_stack(other->holder, callback->holder)) {
            return 0;
        }
    }
    if (node->overlaps == MOST_OVERLAPS) {
        return 1;
    }
    node->overlaps++;
    return 0;
}

void
hold(Lease *lease)
{
    if (lease->state != WAITING) {
        return;
    }
    Node *node = lease->node;
    ring_append(lease->role >= ROLE_CLEANUP ? &acting_leases : &stripe_of(node)->leases,
                &lease->in_process);
    if (node != NULL && (node->state <= CLOSED || lease->role == ROLE_CALLBACK)) {
        node->count++;
        lease->counts = 1;
    }
    lease->state = HELD;
}

static int
is_granted(const Lease *lease)
{
    return lease->place == OWN_PLACE || lease->place == SHARED_PLACE;
}

static PyObject *
task_of(PyObject *holder)
{
    return holder ? PyTuple_GET_ITEM(holder, HOLDER_TASK) : Py_None;
}

/* Bring `by_task` up to date, after a change of a lease's place or holder. */
static void
count_task(Lease *lease)
{
    lease->lock->by_task -= lease->by_task;
    lease->by_task = is_granted(lease) && task_of(lease->holder) != Py_None;
    lease->lock->by_task += lease->by_task;
}

/* Give a lease a place of its own or, with `beside`, a share in that lease's. */
void
grant(Transition *transition, Lease *lease, Lease *beside)
{
    Lock *lock = lease->lock;
    ring_remove(&lease->in_lock);
    ring_insert_after(beside ? &beside->in_lock : lock->granted.previous, &lease->in_lock);
    lease->place = beside ? SHARED_PLACE : OWN_PLACE;
    lock->taken += !beside;
    count_task(lease);
    hold(lease);
    if (lease->waiters != NULL) {
        take_waiters(transition, &lease->waiters);
    }
}

/* The granted lease beside which this one may re-enter, if any. Those that are granted have one
 * stack and at most one task, so the first of each speaks for the rest. */
static Lease *
find_reentry(Lease *lease)
{
    Lock *lock = lease->lock;
    if (!lock->reentrant || ring_is_empty(&lock->granted)) {
        return NULL;
    }
    Link *at = lock->granted.next;
    Lease *first = ITEM(Lease, in_lock, at);
    if (!shares_stack(first->holder, lease->holder)) {
        return NULL;
    }
    while (lock->by_task > 0 && !ITEM(Lease, in_lock, at)->by_task) {
        at = at->next;
    }
    PyObject *task = task_of(ITEM(Lease, in_lock, at)->holder);
    return task == Py_None || task == task_of(lease->holder) ? first : NULL;
}

static void
request(Transition *transition, Lease *lease)
{
    Lock *lock = current_lock(lease->lock);
    Lease *beside = find_reentry(lease);
    if (beside != NULL || lock->taken < lock->places) {
        grant(transition, lease, beside);
    }
    else if (lease->place != IN_LINE) {
        ring_append(&lock->queue, &lease->in_lock);
        lease->place = IN_LINE;
    }
}

void
leave_lock(Transition *transition, Lease *lease)
{
    Lock *lock = lease->lock;
    if (lease->place == NO_PLACE || lease->place == BYPASSED || lease->generation != generation) {
        return;
    }
    if (lease->place == OWN_PLACE) {
        Link *next = lease->in_lock.next;
        if (next != &lock->granted && ITEM(Lease, in_lock, next)->place == SHARED_PLACE) {
            ITEM(Lease, in_lock, next)->place = OWN_PLACE;
        }
        else {
            lock->taken--;
        }
    }
    ring_remove(&lease->in_lock);
    lease->place = NO_PLACE;
    count_task(lease);
    while (lock->taken < lock->places && !ring_is_empty(&lock->queue)) {
        grant(transition, ITEM(Lease, in_lock, lock->queue.next), NULL);
    }
}

int
admit(Transition *transition, Lease *lease, int take_lock)
{
    Node *node = lease->node;
    lease->generation = generation;
    if (node != NULL) {
        current(node);
        int last = lease->role == ROLE_CALL       ? OPEN
                   : lease->role != ROLE_CALLBACK ? CLOSED
                   : is_usable(node)              ? DESTROYING
                                                  : OPEN;
        if (node->state > last ||
            (lease->role == ROLE_CALLBACK && would_starve_close(node, lease))) {
            return 0;
        }
        ring_append(&node->leases, &lease->on_node);
    }
    take_lock = take_lock && lease->lock != NULL;
    if (!take_lock || lease->role != ROLE_CALL) {
        hold(lease);
    }
    if (take_lock) {
        request(transition, lease);
    }
    return 1;
}

int
branch(Lease *lease, Lease *trunk)
{
    Node *node = current(lease->node);
    lease->generation = generation;
    if (trunk->state != HELD || node->state > CLOSED || !is_usable(node)) {
        return 0;
    }
    if (trunk->kept != NULL && trunk->generation == generation) {
        /* It shares the trunk's list, and so its place among the lists that `replace` has linked. */
        ring_insert_after(&trunk->on_node, &lease->on_node);
        lease->kept = Py_NewRef(trunk->kept);
    }
    else {
        ring_append(&node->leases, &lease->on_node);
    }
    hold(lease);
    lease->call = trunk->call;
    if (trunk->place == BYPASSED) {
        lease->place = BYPASSED;
    }
    else if (is_granted(trunk) && !trunk->lock->reentrant && trunk->generation == generation) {
        grant(NULL, lease, trunk);
    }
    return 1;
}

/* Takes the reference to `holder`, and returns one for the caller to drop afterwards. */
PyObject *
enter(Transition *transition, Lease *lease, PyObject *holder)
{
    if (lease->state != HELD || lease->generation != generation) {
        return holder;
    }
    PyObject *former = lease->holder;
    if (former != holder && is_granted(lease) && lease->lock->reentrant) {
        int is_shared = lease->lock->granted.next != lease->lock->granted.previous;
        if (!shares_stack(former, holder) || (is_shared && task_of(former) != task_of(holder))) {
            leave_lock(transition, lease);
        }
    }
    lease->holder = holder;
    lease->is_bound = lease->is_entered = 1;
    if (former != holder && lease->lock != NULL) {
        count_task(lease);
    }
    if (lease->lock != NULL && (lease->place == NO_PLACE || lease->place == IN_LINE)) {
        request(transition, lease);
    }
    return former;
}

void
end_lease(Transition *transition, Lease *lease, int keep_lock)
{
    Node *node = lease->node;
    lease->state = RELEASED;
    if (lease->generation != generation) {
        return;
    }
    ring_remove(&lease->in_process);
    if (!keep_lock && lease->lock != NULL) {
        leave_lock(transition, lease);
    }
    if (lease->on_node.next != NULL) {
        ring_remove(&lease->on_node);
        node->count -= lease->counts;
        lease->counts = 0;
        if (node->waiters != NULL && (node->state == OPEN || node->count == 0)) {
            take_waiters(transition, &node->waiters);
        }
    }
    if (lease->waiters != NULL) {
        take_waiters(transition, &lease->waiters);
    }
}

int
is_in_line(Transition *transition, Lease *lease)
{
    if (lease->place != IN_LINE || lease->generation != generation) {
        return 0;
    }
    request(transition, lease);
    return lease->place == IN_LINE;
}

static PyObject *
bypass_lock(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!Py_IS_TYPE(object, &LeaseType)) {
        return PyErr_Format(PyExc_TypeError, "not a lease");
    }
    Lease *lease = (Lease *)object;
    Transition transition = begin(NULL);
    if (lease->place == IN_LINE && lease->generation == generation) {
        ring_remove(&lease->in_lock);
        lease->place = BYPASSED;
        hold(lease);
    }
    end(&transition);
    Py_RETURN_NONE;
}

static int
is_chosen(Lease *lease, Lease *leader)
{
    if (leader->node == lease->node) {
        return lease->call == leader->call;
    }
    PyObject *holder = leader->state == HELD ? leader->holder : NULL;
    return holder != NULL && shares_stack(lease->holder, holder) &&
           task_of(lease->holder) == task_of(holder);
}

static int
flag(Lease *lease, int again, PyObject *hooks)
{
    if (lease->state != HELD || lease->role != ROLE_CALL) {
        return 0;
    }
    int is_new = !lease->cancelled;
    lease->cancelled = 1;
    if (lease->on_cancel == NULL || lease->garbage) {
        return 0;
    }
    if (lease->hook == NULL &&
        (lease->hook = Py_BuildValue("{OO}", function_name, lease->on_cancel)) == NULL) {
        return -1;
    }
    return is_new || again ? PyList_Append(hooks, lease->hook) : 0;
}

static PyObject *
cancel(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *hooks;
    if (check_arguments("NOO", args, count) < 0 || (hooks = PyList_New(0)) == NULL) {
        return NULL;
    }
    Node *node = (Node *)args[0];
    Lease *one = Py_IS_TYPE(args[1], &LeaseType) ? (Lease *)args[1] : NULL;
    int again = args[2] == Py_True, status = 0;
    Transition transition = begin(NULL);
    current(node);
    if (one != NULL && !one->is_leader) { /* with no search, since a queue can be long */
        status = one->generation == generation ? flag(one, again, hooks) : 0;
    }
    else {
        EACH(at, &node->leases) {
            Lease *lease = ITEM(Lease, on_node, at);
            if (status == 0 && (one == NULL || is_chosen(lease, one))) {
                status = flag(lease, again, hooks);
            }
        }
    }
    end(&transition);
    if (status < 0) {
        Py_CLEAR(hooks);
    }
    return hooks;
}

static PyObject *
acting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *found = PyList_New(0);
    int status = found ? 0 : -1;
    Transition transition = begin(NULL);
    EACH(at, &acting_leases) {
        Lease *lease = ITEM(Lease, in_process, at);
        PyObject *item = status < 0 ? NULL
                                    : Py_BuildValue("OiO", OR_NONE(lease->node), lease->role,
                                                    OR_NONE(lease->holder));
        status = item ? PyList_Append(found, item) : -1;
        Py_XDECREF(item);
    }
    end(&transition);
    if (status < 0) {
        Py_CLEAR(found);
    }
    return found;
}

/* A key must be hashed and compared without running Python code. */
static PyObject **
waiters_of(PyObject *subject)
{
    return Py_IS_TYPE(subject, &LeaseType) ? &((Lease *)subject)->waiters
                                           : &current((Node *)subject)->waiters;
}

static int
check_watch(PyObject *const *args, Py_ssize_t count)
{
    return check_arguments(count && Py_IS_TYPE(args[0], &LeaseType) ? "OOO" : "NOO", args, count);
}

static PyObject *
watch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_watch(args, count) < 0) {
        return NULL;
    }
    Transition transition = begin(NULL);
    PyObject **waiters = waiters_of(args[0]);
    if (*waiters == NULL) {
        *waiters = PyDict_New();
    }
    int added = *waiters != NULL && PyDict_SetDefault(*waiters, args[1], args[2]) != NULL;
    end(&transition);
    return added ? Py_NewRef(Py_None) : NULL;
}

static PyObject *
unwatch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *before = NULL;
    if (check_watch(args, count) < 0) {
        return NULL;
    }
    Transition transition = begin(NULL);
    PyObject *waiters = *waiters_of(args[0]);
    /* The caller's references keep the key and the waiter from being freed here. */
    int removed = waiters != NULL && (before = PyDict_GetItemWithError(waiters, args[1])) &&
                  before == args[2] && PyDict_DelItem(waiters, args[1]) == 0;
    end(&transition);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(removed);
}

static PyObject *
notify(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (check_arguments("N", args, count) < 0) {
        return NULL;
    }
    Transition transition = begin(NULL);
    take_waiters(&transition, waiters_of(args[0]));
    end(&transition);
    return call_waiters(&transition, WAKE_HERE) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef lease_functions[] = {
    {"acting", METHOD(acting), METH_NOARGS, NULL},
    {"bypass_lock", METHOD(bypass_lock), METH_O, NULL},
    {"cancel", METHOD(cancel), METH_FASTCALL, NULL},
    {"notify", METHOD(notify), METH_FASTCALL, NULL},
    {"unwatch", METHOD(unwatch), METH_FASTCALL, NULL},
    {"watch", METHOD(watch), METH_FASTCALL, NULL},
    {0},
};
