/* The Python face of the codec: checks arguments, then works without the GIL. _native.pyi has the signatures. */
#include "pool.h"

#include "codec.h"

static const Kernels *kernels;

/* Work on less than this takes less time than handing the GIL over. */
enum { BRIEF = 16 << 10 };

#define WITHOUT_GIL(size, statement)                                                                          \
    do {                                                                                                      \
        PyThreadState *state = (size) >= BRIEF ? PyEval_SaveThread() : NULL;                                  \
        statement;                                                                                            \
        if (state) PyEval_RestoreThread(state);                                                               \
    } while (0)

static bool describe(Chunk *c, const Py_buffer *data, Py_ssize_t lead, const Py_buffer *base) {
    c->size = (size_t)data->len;
    c->lead = (size_t)lead;
    c->base = base->buf;
    c->base_size = (size_t)base->len;
    const char *fault = chunk_fault(c);
    if (fault) PyErr_SetString(PyExc_ValueError, fault);
    return !fault;
}

static PyObject *estimate(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, base;
    Py_ssize_t lead;
    Chunk c;
    if (!PyArg_ParseTuple(args, "y*iinz*", &data, &c.dtype, &c.codec, &lead, &base)) return NULL;
    const Kernels *k = kernels;
    PyObject *result = NULL;
    if (describe(&c, &data, lead, &base)) {
        size_t size;
        WITHOUT_GIL(c.size, size = chunk_estimate(k, &c, data.buf));
        result = PyLong_FromSize_t(size);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    return result;
}

static PyObject *fit_grid(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int dtype;
    if (!PyArg_ParseTuple(args, "y*i", &data, &dtype)) return NULL;
    const Kernels *k = kernels;
    PyObject *result = NULL;
    Lease *scratch = NULL;
    if (!grid_suits(dtype, data.buf, (size_t)data.len)) {
        result = Py_NewRef(Py_None);
    } else if ((scratch = lease_new(CHUNK_SCRATCH))) {
        u8 *grid = scratch->bytes + CHUNK_SCRATCH - GRID_BOUND;
        size_t size;
        WITHOUT_GIL(data.len, size = grid_fit(k, dtype, data.buf, (size_t)data.len, scratch->bytes, grid));
        result = PyBytes_FromStringAndSize((char *)grid, (Py_ssize_t)size);
    }
    Py_XDECREF(scratch);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *run_encoder(const Chunk *c, const u8 *data, const Prepared *prepared, size_t *nans) {
    const Kernels *k = kernels;
    Lease *scratch = lease_new(CHUNK_SCRATCH), *out = scratch ? lease_new(chunk_bound(c)) : NULL;
    PyObject *payload = NULL;
    if (out) {
        size_t size;
        WITHOUT_GIL(c->size, size = chunk_encode(k, c, data, prepared, scratch->bytes, out->bytes, nans));
        payload = lease_result(out, size);
    }
    Py_XDECREF(out);
    Py_XDECREF(scratch);
    return payload;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, base;
    Py_ssize_t lead;
    Chunk c;
    size_t nans = 0;
    if (!PyArg_ParseTuple(args, "y*iinz*", &data, &c.dtype, &c.codec, &lead, &base)) return NULL;
    PyObject *payload = describe(&c, &data, lead, &base) ? run_encoder(&c, data.buf, NULL, &nans) : NULL;
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    return payload ? Py_BuildValue("Nn", payload, (Py_ssize_t)nans) : NULL;
}

static PyObject *encode_prepared(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, base, planes, counts;
    Py_ssize_t lead;
    Chunk c;
    PyObject *payload = NULL;
    if (!PyArg_ParseTuple(args, "y*iinz*y*y*", &data, &c.dtype, &c.codec, &lead, &base, &planes, &counts)) return NULL;
    if (describe(&c, &data, lead, &base)) {
        if ((size_t)planes.len == chunk_elements(&c) * dtype_width(c.dtype) &&
            (size_t)counts.len == chunk_planes(&c) * sizeof(u32[256]))
            payload = run_encoder(&c, data.buf, &(Prepared){planes.buf, counts.buf}, NULL);
        else
            PyErr_SetString(PyExc_ValueError, "its planes or counts are of another size");
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    PyBuffer_Release(&planes);
    PyBuffer_Release(&counts);
    return payload;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer payload, base;
    Py_ssize_t size;
    int codec;
    if (!PyArg_ParseTuple(args, "iy*nz*", &codec, &payload, &size, &base)) return NULL;
    const Kernels *k = kernels;
    Lease *scratch = lease_new(CHUNK_SCRATCH), *out = scratch ? lease_new((size_t)size) : NULL;
    PyObject *result = NULL;
    if (out) {
        Chunk c = {.codec = codec, .size = (size_t)size, .base = base.buf, .base_size = (size_t)base.len};
        Input in = {payload.buf, (const u8 *)payload.buf + payload.len};
        const char *fault;
        WITHOUT_GIL(size, fault = chunk_decode(k, c, in, scratch->bytes, out->bytes));
        if (fault) PyErr_SetString(PyExc_ValueError, fault);
        else result = lease_result(out, c.size);
    }
    Py_XDECREF(out);
    Py_XDECREF(scratch);
    PyBuffer_Release(&payload);
    PyBuffer_Release(&base);
    return result;
}

static PyObject *nans(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int dtype;
    size_t count;
    if (!PyArg_ParseTuple(args, "y*i", &data, &dtype)) return NULL;
    WITHOUT_GIL(data.len, count = count_nans(dtype, data.buf, (size_t)data.len));
    PyBuffer_Release(&data);
    return PyLong_FromSize_t(count);
}

static PyObject *is_zero(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    bool zero = all_equal(data.buf, MIN((size_t)data.len, BRIEF), 0);
    if (zero) WITHOUT_GIL(data.len, zero = all_equal(data.buf, (size_t)data.len, 0));
    PyBuffer_Release(&data);
    return PyBool_FromLong(zero);
}

static PyObject *same(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer a, b;
    if (!PyArg_ParseTuple(args, "y*y*", &a, &b)) return NULL;
    bool equal = a.len == b.len;
    if (equal && a.len) WITHOUT_GIL(a.len, equal = !memcmp(a.buf, b.buf, (size_t)a.len));
    PyBuffer_Release(&a);
    PyBuffer_Release(&b);
    return PyBool_FromLong(equal);
}

static PyObject *cut(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    size_t length;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    WITHOUT_GIL(data.len, length = cut_point(data.buf, (size_t)data.len));
    PyBuffer_Release(&data);
    return PyLong_FromSize_t(length);
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (const Kernels *k = KERNELS; names && k->name; k++) {
        if (!k->supported()) continue;
        PyObject *name = PyUnicode_FromString(k->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_instruction_set(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (const Kernels *k = KERNELS; k->name; k++) {
        if (strcmp(k->name, name) || !k->supported()) continue;
        kernels = k;
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no %s", name);
}

static PyMethodDef methods[] = {
    {"estimate", estimate, METH_VARARGS, NULL},
    {"fit_grid", fit_grid, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"encode_prepared", encode_prepared, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"count_nans", nans, METH_VARARGS, NULL},
    {"is_zero", is_zero, METH_VARARGS, "Whether every byte is zero."},
    {"same", same, METH_VARARGS, "Whether two buffers are equal; far faster than == on a memoryview."},
    {"cut_point", cut, METH_VARARGS, "The length of the first content-defined chunk."},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ckptfs_accel._native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    plane_init();
    scan_init();
    for (const Kernels *k = KERNELS; k->name; k++)
        if (k->supported()) kernels = k;
    if (PyType_Ready(&LeaseType)) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, BLOCK) || PyModule_AddIntMacro(module, GRID))) Py_CLEAR(module);
    return module;
}
