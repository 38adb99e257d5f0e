/* The gate in C. `../twin/` is its specification, file for file, and has the comments on what each
 * transition means. The comments here are on what is particular to C.
 *
 * Every field below is read and written between `begin` and `end`, unless it is marked as fixed.
 * Nothing that can run Python code (a call, a decref, a collection) happens in between. */

#ifndef LIFEGUARD_GATE_H
#define LIFEGUARD_GATE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#define PyObject_GetOptionalAttr _PyObject_LookupAttr
#endif

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

#ifdef __GNUC__
#pragma GCC visibility push(hidden)
#endif

/* The numbers of `../terms.py`. */
enum { OPEN, CLOSED, DESTROYING, ENDING, DONE };
enum { MOST_OVERLAPS = 8 };
enum { DETACHED = 1, TRANSFERRED, INHERITED, ABANDONED };
enum { ROLE_CALL, ROLE_PIN, ROLE_CALLBACK, ROLE_CLEANUP, ROLE_HOOK };
enum { ALONE, OWNED, GRACEFUL };
enum { READY, GONE, LEASED, CLAIMED, NEEDED };
enum { RELINKED, CYCLE, REFUSED };
enum { NEED, NEED_EVEN_IF_CLOSED, OWNER, TRANSFER };

enum { WAITING, HELD, RELEASED };

/* A lease's place in its lock. Those that share a place follow the one that owns it. */
enum { NO_PLACE, IN_LINE, OWN_PLACE, SHARED_PLACE, BYPASSED };

/* The fields of a Holder. */
enum { HOLDER_THREAD, HOLDER_GREENLET, HOLDER_TASK, HOLDER_IDENT };

/* Rings: doubly linked lists that do not own their items ------------------------------------ */

typedef struct Link {
    struct Link *previous, *next;
} Link;

#define ITEM(type, field, link) ((type *)((char *)(link) - offsetof(type, field)))

/* The body may remove `at` from the ring. */
#define EACH(at, ring)                                                                            \
    for (Link *at = (ring)->next, *at##_next; at##_next = at->next, at != (ring); at = at##_next)

static inline void
ring_clear(Link *ring)
{
    ring->previous = ring->next = ring;
}

static inline int
ring_is_empty(const Link *ring)
{
    return ring->next == ring;
}

static inline void
ring_insert_after(Link *at, Link *link)
{
    *link = (Link){at, at->next};
    at->next->previous = link;
    at->next = link;
}

static inline void
ring_append(Link *ring, Link *link)
{
    ring_insert_after(ring->previous, link);
}

static inline void
ring_remove(Link *link)
{
    if (link->next != NULL) {
        link->previous->next = link->next;
        link->next->previous = link->previous;
        link->next = NULL;
    }
}

/* The records ------------------------------------------------------------------------------- */

typedef struct Node Node;

typedef struct Edge {
    Link link; /* among the dependants of `to`, until `from` is DONE */
    Node *from, *to;
    struct Edge *older;   /* the next of the needs of `from` */
    struct Edge **source; /* of a need: the field that points to it */
} Edge;

typedef struct {
    PyObject_HEAD
    Link granted, queue;
    PyObject *blocks; /* a list of the turns of `with` blocks; fixed */
    Py_ssize_t places, serial; /* fixed */
    Py_ssize_t taken, by_task; /* the places, and the granted leases whose holder is a task */
    unsigned generation;
    char reentrant; /* fixed */
} Lock;

struct Node {
    PyObject_HEAD
    Link registered, leases, dependants;
    Edge *owner, *needs;
    PyObject *value, *destroy, *label, *options, *trace, *handle, *kept, *waiters;
    Lock *lock;        /* fixed once it is set */
    Py_ssize_t serial; /* fixed */
    int count;
    unsigned generation;
    char state, skip, forked, reuse, tracked, keeps_alive, off_loop, dispatched;
    char retires, promised, overlaps;
    char seen; /* within one transition */
};

typedef struct {
    PyObject_HEAD
    Node *node; /* fixed, as are `lock` and `role` */
    Lock *lock;
    Link on_node, in_process, in_lock;
    PyObject *handle, *on_cancel, *hook, *view, *holder, *note, *kept, *waiters, *weak_references;
    uint64_t call;
    unsigned generation;
    char role, state, place, counts, cancelled, by_task, is_bound, is_entered, is_leader;
    char garbage;  /* the collector is about to clear what it refers to: hand none of that out */
    char finished; /* nothing is left for its deallocation to release */
} Lease;

typedef struct {
    PyObject_HEAD
    Node *node; /* fixed once linked */
    PyObject *weak_references;
} Handle;

extern PyTypeObject NodeType, LockType, LeaseType, HandleType, GuardType, CallbackType;

/* transition.c ------------------------------------------------------------------------------ */

#ifdef Py_GIL_DISABLED
#define STRIPES 16
#else
#define STRIPES 1
#endif

typedef struct {
    Link leases; /* those that are held, on this stripe's nodes, and are not `acting` */
    uint64_t calls;
#ifdef Py_GIL_DISABLED
    PyMutex mutex;
    char own_cache_line[128];
#endif
} Stripe;

typedef struct {
    Stripe *stripe;    /* the only one that it holds, or NULL for all */
    PyObject *waiters; /* a dict of them, to call afterwards */
    PyObject *more;    /* a list of further dicts */
    int collecting;    /* the collector was on */
} Transition;

extern Stripe stripes[STRIPES];
extern Link acting_leases;
extern unsigned generation;
extern PyObject *policy, *plain_options;

static inline Stripe *
stripe_of(const Node *node)
{
    return &stripes[node ? (size_t)node->serial % STRIPES : 0];
}

/* With a node, a transition touches only that node and its leases, and allocates nothing. */
static inline Transition
begin(const Node *node)
{
    Transition transition = {node ? stripe_of(node) : NULL, NULL, NULL, 0};
#ifdef Py_GIL_DISABLED
    for (int i = 0; i < (node ? 1 : STRIPES); i++) {
        PyMutex_Lock(&(node ? transition.stripe : &stripes[i])->mutex);
    }
#elif PY_VERSION_HEX < 0x030C0000 /* later versions collect only between instructions */
    transition.collecting = node == NULL && PyGC_Disable();
#endif
    return transition;
}

static inline void
end(const Transition *transition)
{
#ifdef Py_GIL_DISABLED
    for (int i = 0; i < (transition->stripe ? 1 : STRIPES); i++) {
        PyMutex_Unlock(&(transition->stripe ? transition->stripe : &stripes[i])->mutex);
    }
#else
    if (transition->collecting) {
        PyGC_Enable();
    }
#endif
}

/* How the waiters of a transition are called. */
enum { WAKE_HERE, WAKE_AS_COLLECTOR, WAKE_ASIDE };

typedef struct {
    PyObject *type, *value, *traceback;
} Error;

int start_transitions(void);
void take_waiters(Transition *transition, PyObject **waiters);
int call_whole(PyObject *function, PyObject *const *args, size_t count);
int call_waiters(Transition *transition, int how);
Error set_aside(void);
void bring_back(Error error);
PyObject *current_holder(void);
PyObject *context_apart(void);
int call_apart(PyObject *context, PyObject *holder, PyObject *destructor, PyObject *value);
int shares_stack(PyObject *holder, PyObject *other);
int is_this_thread(PyObject *holder);

#define POLICY(...) PyObject_CallMethod(policy, __VA_ARGS__)
#define OR_NONE(object) ((object) ? (PyObject *)(object) : Py_None)
#define OR_NULL(object) ((object) == Py_None ? NULL : (object))
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

static inline int
status_of(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* records.c --------------------------------------------------------------------------------- */

#define EACH_EDGE(edge, node)                                                                     \
    for (Edge *edge = (node)->owner ? (node)->owner : (node)->needs; edge != NULL;                \
         edge = edge == (node)->owner ? (node)->needs : edge->older)

void inherit_node(Node *node);
void free_edges(Edge *edge);
void append(PyObject **list, PyObject *item);
void append_hold(PyObject **list, Lease *lease);

static inline Node *
current(Node *node)
{
    if (node->generation != generation) {
        inherit_node(node);
    }
    return node;
}

static inline Lock *
current_lock(Lock *lock)
{
    if (lock->generation != generation) {
        ring_clear(&lock->granted);
        ring_clear(&lock->queue);
        lock->taken = lock->by_task = 0;
        lock->generation = generation;
    }
    return lock;
}

static inline int
is_usable(const Node *node)
{
    return node->skip != INHERITED || node->reuse;
}

static inline int
is_freed(Node *node)
{
    return current(node)->state != OPEN && node->state != DONE && ring_is_empty(&node->dependants);
}

/* leases.c: call these within a transition that `begin_for` began, or within one of all ------ */

static inline Transition
begin_for(const Lease *lease)
{
    return begin(lease->lock || lease->role >= ROLE_CLEANUP ? NULL : lease->node);
}

int admit(Transition *transition, Lease *lease, int take_lock);
int branch(Lease *lease, Lease *trunk);
void hold(Lease *lease);
void grant(Transition *transition, Lease *lease, Lease *beside);
PyObject *enter(Transition *transition, Lease *lease, PyObject *holder);
void end_lease(Transition *transition, Lease *lease, int keep_lock);
void leave_lock(Transition *transition, Lease *lease);
int is_in_line(Transition *transition, Lease *lease);
extern PyMethodDef lease_functions[], graph_functions[], object_functions[];

/* lock.c: call this within a transition of all ----------------------------------------------- */

PyObject *places_if_full(Lock *lock);

/* objects.c --------------------------------------------------------------------------------- */

extern int audited;
int start_objects(void);
Lease *new_lease(Node *node, int role, Lock *lock, PyObject *handle, PyObject *holder);
int release(Lease *lease, int dropped);
int leave_block(Lease *lease);
Node *node_of(Handle *handle);

/* callback.c -------------------------------------------------------------------------------- */

PyObject *take_exception(void);

/* guard.c ----------------------------------------------------------------------------------- */

extern PyMethodDef guard_functions[];

/* ctrl_c.c ---------------------------------------------------------------------------------- */

extern unsigned long main_thread;
int hold_ctrl_c(void);
void release_ctrl_c(void);
void forget_ctrl_c(void);

/* module.c ---------------------------------------------------------------------------------- */

/* Set once, with the policy. */
extern PyObject *call_function, *canceller, *heap_pop, *heap_push, *identify;
extern PyObject *policy_aside, *policy_as_collector, *policy_disarm, *policy_dropped;
extern PyObject *cover_name, *function_name, *handle_name, *handoff_name, *on_cancel_name;

/* Check the positional arguments of a function: N is a node, n a node or None, O anything. */
int check_arguments(const char *types, PyObject *const *args, Py_ssize_t count);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif

#endif
