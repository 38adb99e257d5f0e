/* The module `lifeguard._gate._c`. */

#include "gate.h"

PyObject *call_function, *canceller, *heap_pop, *heap_push, *identify;
PyObject *policy_aside, *policy_as_collector, *policy_disarm, *policy_dropped;
PyObject *cover_name, *function_name, *handle_name, *handoff_name, *on_cancel_name;

int
check_arguments(const char *types, PyObject *const *args, Py_ssize_t count)
{
    Py_ssize_t i = 0;
    while (i < count && types[i] != '\0' &&
           (types[i] == 'O' || (types[i] == 'n' && args[i] == Py_None) ||
            PyObject_TypeCheck(args[i], &NodeType))) {
        i++;
    }
    if (i == count && types[i] == '\0') {
        return 0;
    }
    PyErr_Format(PyExc_TypeError, "the gate was given a wrong argument %zd", i + 1);
    return -1;
}

/* The gate's state is the process's, but a legacy subinterpreter gets a copy of this module. Its
 * exit would close every other interpreter's handles, so only the first may use the gate. */
static PyObject *
claim_interpreter(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    static int64_t first = -1;
    int64_t here = PyInterpreterState_GetID(PyInterpreterState_Get());
    first = first == -1 ? here : first;
    return PyBool_FromLong(first == here);
}

static PyObject *
import(const char *module_name, const char *name)
{
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *object = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return object;
}

/* Called once, as lifeguard is imported. */
static PyObject *
set_policy(PyObject *Py_UNUSED(module), PyObject *given)
{
    if (!(call_function = import("operator", "call")) || !(heap_pop = import("heapq", "heappop")) ||
        !(heap_push = import("heapq", "heappush")) ||
        !(identify = import("lifeguard._gate.holder", "identify")) ||
        !(plain_options = PyObject_GetAttrString(given, "PLAIN")) ||
        !(canceller = PyObject_GetAttrString(given, "canceller")) ||
        !(policy_aside = PyObject_GetAttrString(given, "aside")) ||
        !(policy_as_collector = PyObject_GetAttrString(given, "as_collector")) ||
        !(policy_disarm = PyObject_GetAttrString(given, "disarm")) ||
        !(policy_dropped = PyObject_GetAttrString(given, "dropped")) ||
        !(cover_name = PyUnicode_InternFromString("_cover")) ||
        !(function_name = PyUnicode_InternFromString("function")) ||
        !(handle_name = PyUnicode_InternFromString("handle")) ||
        !(handoff_name = PyUnicode_InternFromString("handoff")) ||
        !(on_cancel_name = PyUnicode_InternFromString("on_cancel"))) {
        return NULL;
    }
    PyObject *ident = PyObject_GetAttrString(given, "MAIN_THREAD");
    if (ident == NULL) {
        return NULL;
    }
    main_thread = PyLong_AsUnsignedLongMask(ident);
    Py_DECREF(ident);
    policy = Py_NewRef(given);
    Py_RETURN_NONE;
}

static PyObject *
get_current_holder(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return current_holder();
}

static PyMethodDef functions[] = {
    {"claim_interpreter", METHOD(claim_interpreter), METH_NOARGS, NULL},
    {"current_holder", METHOD(get_current_holder), METH_NOARGS, NULL},
    {"set_policy", METHOD(set_policy), METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "lifeguard._gate._c",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC
PyInit__c(void)
{
    if (start_transitions() < 0 || start_objects() < 0) {
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&NodeType, &LockType, &LeaseType, &HandleType, &GuardType,
                             &CallbackType};
    PyMethodDef *tables[] = {graph_functions, lease_functions, object_functions,
                             guard_functions};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++) {
        if (PyModule_AddType(module, types[i]) < 0) {
            Py_CLEAR(module);
        }
    }
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0) {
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
