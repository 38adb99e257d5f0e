/* One call of Run on numeric arrays, in C: through ctypes, the dozen calls around it take five
 * times as long as a small model does. call.py does the same for every kind of tensor, and is used
 * whenever this declines or has not been compiled.
 *
 * Nothing is included from ONNX Runtime or numpy. The caller passes the functions, holds a lease
 * that keeps the pointers valid, and has checked that the outputs are numeric tensors. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define MAX_RANK 64                /* numpy's */
#define SLOW_COPY (1 << 20)        /* bytes; a larger copy lets other threads run */

#ifdef _WIN32
#define ORT_CALL __stdcall
#else
#define ORT_CALL
#endif

typedef void *Status;

/* In the order of _NATIVE_FUNCTIONS in call.py. */
typedef struct {
    Status (ORT_CALL *CreateTensorWithDataAsOrtValue)(
        void *, void *, size_t, const int64_t *, size_t, int, void **);
    Status (ORT_CALL *Run)(
        void *, void *, const char **, void **, size_t, const char **, size_t, void **);
    Status (ORT_CALL *GetTensorTypeAndShape)(void *, void **);
    Status (ORT_CALL *GetTensorElementType)(void *, int *);
    Status (ORT_CALL *GetDimensionsCount)(void *, size_t *);
    Status (ORT_CALL *GetDimensions)(void *, int64_t *, size_t);
    Status (ORT_CALL *GetTensorMutableData)(void *, void **);
    void (ORT_CALL *ReleaseTensorTypeAndShapeInfo)(void *);
    void (ORT_CALL *ReleaseValue)(void *);
} Functions;

/* The first arguments of run(), which are the same for every run of a session. */
typedef struct {
    Functions api;
    void *cpu;           /* OrtMemoryInfo */
    PyObject *fail;      /* fail(status) releases the status and raises its error */
    PyObject *ndarray;
    PyObject *empty;     /* numpy.empty */
    PyObject *elements;  /* {numeric dtype: ONNX element type} */
    PyObject *dtypes;    /* {ONNX element type: dtype} */
    PyObject *dtype;     /* the string "dtype" */
} Binding;

enum { FAILED = -1, DECLINED, DONE };

static int
check(const Binding *b, Status status)
{
    if (status == NULL)
        return DONE;
    PyObject *result = PyObject_CallFunction(b->fail, "N", PyLong_FromVoidPtr(status));
    if (result != NULL) {
        Py_DECREF(result);
        PyErr_SetString(PyExc_SystemError, "a failed status was not raised");
    }
    return FAILED;
}

/* Wrap an array's memory as a tensor. The caller releases `view` and `value` whatever happens. */
static int
lend(const Binding *b, PyObject *array, Py_buffer *view, void **value)
{
    if ((PyObject *)Py_TYPE(array) != b->ndarray)
        return DECLINED;
    PyObject *dtype = PyObject_GetAttr(array, b->dtype);
    if (dtype == NULL)
        return FAILED;
    PyObject *element = PyDict_GetItemWithError(b->elements, dtype);
    Py_DECREF(dtype);
    if (element == NULL)
        return PyErr_Occurred() ? FAILED : DECLINED;
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES) < 0)
        return FAILED;
    if (view->ndim > MAX_RANK || !PyBuffer_IsContiguous(view, 'C') ||
        (uintptr_t)view->buf % (uintptr_t)view->itemsize != 0)
        return DECLINED;
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < view->ndim; axis++)
        shape[axis] = view->shape[axis];
    return check(b, b->api.CreateTensorWithDataAsOrtValue(
        b->cpu, view->buf, (size_t)view->len, shape, (size_t)view->ndim,
        (int)PyLong_AsLong(element), value));
}

static PyObject *
empty_like(const Binding *b, void *value)
{
    void *info = NULL;
    int element = 0;
    size_t rank = 0;
    int64_t sizes[MAX_RANK];
    if (check(b, b->api.GetTensorTypeAndShape(value, &info)) == FAILED)
        return NULL;
    Status status = b->api.GetTensorElementType(info, &element);
    if (status == NULL)
        status = b->api.GetDimensionsCount(info, &rank);
    if (status == NULL && rank <= MAX_RANK)
        status = b->api.GetDimensions(info, sizes, rank);
    b->api.ReleaseTensorTypeAndShapeInfo(info);
    if (check(b, status) == FAILED)
        return NULL;
    if (rank > MAX_RANK)
        return PyErr_Format(PyExc_ValueError, "an output has %zu axes, too many for numpy", rank);

    PyObject *shape = PyTuple_New((Py_ssize_t)rank);
    for (size_t axis = 0; shape != NULL && axis < rank; axis++) {
        PyObject *size = PyLong_FromLongLong(sizes[axis]);
        if (size == NULL)
            Py_CLEAR(shape);
        else
            PyTuple_SET_ITEM(shape, axis, size);
    }
    PyObject *key = shape == NULL ? NULL : PyLong_FromLong(element);
    PyObject *dtype = key == NULL ? NULL : PyObject_GetItem(b->dtypes, key);
    PyObject *arguments[] = {shape, dtype};
    PyObject *array = dtype == NULL ? NULL : PyObject_Vectorcall(b->empty, arguments, 2, NULL);
    Py_XDECREF(shape);
    Py_XDECREF(key);
    Py_XDECREF(dtype);
    return array;
}

/* Copy a tensor into memory of numpy's, which outlives the session and the library. */
static PyObject *
copy_out(const Binding *b, void *value)
{
    Py_buffer view;
    void *data = NULL;
    PyObject *array = empty_like(b, value);
    if (array == NULL || check(b, b->api.GetTensorMutableData(value, &data)) == FAILED ||
        PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(array);
        return NULL;
    }
    if (view.len >= SLOW_COPY) {
        Py_BEGIN_ALLOW_THREADS
        memcpy(view.buf, data, (size_t)view.len);
        Py_END_ALLOW_THREADS
    }
    else if (view.len > 0) {
        memcpy(view.buf, data, (size_t)view.len);
    }
    PyBuffer_Release(&view);
    return array;
}

/* `items` is a list of (name, array) and `outputs` a tuple of names. No other thread can change
 * either, and they keep the names and arrays alive while the GIL is released. */
static PyObject *
run_items(const Binding *b, void *session, void *options, PyObject *outputs, PyObject *items)
{
    size_t fed = (size_t)PyList_GET_SIZE(items), fetched = (size_t)PyTuple_GET_SIZE(outputs);
    size_t count = fed + fetched;
    Py_buffer *views = PyMem_Calloc(1, fed * sizeof(Py_buffer) + 2 * count * sizeof(void *));
    if (views == NULL)
        return PyErr_NoMemory();
    void **values = (void **)(views + fed);  /* the inputs, then the outputs; `names` likewise */
    const char **names = (const char **)(values + count);

    int state = DONE;
    for (size_t i = 0; state == DONE && i < count; i++) {
        PyObject *item = i < fed ? PyList_GET_ITEM(items, i) : NULL;
        PyObject *name = item ? PyTuple_GET_ITEM(item, 0) : PyTuple_GET_ITEM(outputs, i - fed);
        if ((names[i] = PyUnicode_AsUTF8(name)) == NULL)
            state = FAILED;
        else if (item != NULL)
            state = lend(b, PyTuple_GET_ITEM(item, 1), &views[i], &values[i]);
    }
    if (state == DONE) {
        Status status;
        Py_BEGIN_ALLOW_THREADS
        status = b->api.Run(session, options, names, values, fed, names + fed, fetched, values + fed);
        Py_END_ALLOW_THREADS
        state = check(b, status);
    }
    PyObject *result = NULL;
    if (state != FAILED)
        result = state == DONE ? PyList_New((Py_ssize_t)fetched) : Py_NewRef(Py_None);
    for (size_t i = 0; state == DONE && result != NULL && i < fetched; i++) {
        PyObject *array = copy_out(b, values[fed + i]);
        if (array == NULL)
            Py_CLEAR(result);
        else
            PyList_SET_ITEM(result, i, array);
    }

    for (size_t i = count; i-- > 0;)
        b->api.ReleaseValue(values[i]);
    for (size_t i = 0; i < fed; i++)
        PyBuffer_Release(&views[i]);
    PyMem_Free(views);
    return result;
}

static PyObject *
run(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    (void)module;
    if (count != 12 || !PyBytes_Check(args[0]) || PyBytes_GET_SIZE(args[0]) != sizeof(Functions) ||
        !PyDict_Check(args[5]) || !PyTuple_Check(args[10]) || !PyDict_Check(args[11])) {
        PyErr_SetString(PyExc_TypeError, "run() takes what call.py gives it");
        return NULL;
    }
    Binding b = {
        .cpu = PyLong_AsVoidPtr(args[1]), .fail = args[2], .ndarray = args[3], .empty = args[4],
        .elements = args[5], .dtypes = args[6], .dtype = args[7],
    };
    memcpy(&b.api, PyBytes_AS_STRING(args[0]), sizeof(Functions));
    void *session = PyLong_AsVoidPtr(args[8]), *options = PyLong_AsVoidPtr(args[9]);
    PyObject *items = PyErr_Occurred() ? NULL : PyDict_Items(args[11]);
    PyObject *result = items == NULL ? NULL : run_items(&b, session, options, args[10], items);
    Py_XDECREF(items);
    return result;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL,
     "Return the outputs, or None unless every input is a packed numeric array."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_run", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC
PyInit__run(void)
{
    return PyModuleDef_Init(&definition);
}
