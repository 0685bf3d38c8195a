/* The Python face of the codec: checks arguments, then works without the GIL. _native.pyi has the signatures. */
#include "pool.h"

#include "frames.h"

static const Kernels *kernels;

/* Work on less than this takes less time than handing the GIL over. */
enum { BRIEF = 16 << 10 };

#define WITHOUT_GIL(size, statement)                                                                          \
    do {                                                                                                      \
        PyThreadState *thread = (size) >= BRIEF ? PyEval_SaveThread() : NULL;                                 \
        statement;                                                                                            \
        if (thread) PyEval_RestoreThread(thread);                                                             \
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

static PyObject *run_encoder(const Chunk *c, const u8 *data, size_t *nans) {
    const Kernels *k = kernels;
    Lease *scratch = lease_new(CHUNK_SCRATCH), *out = scratch ? lease_new(chunk_bound(c)) : NULL;
    PyObject *payload = NULL;
    if (out) {
        size_t size;
        WITHOUT_GIL(c->size, size = chunk_encode(k, c, data, scratch->bytes, out->bytes, nans));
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
    PyObject *payload = describe(&c, &data, lead, &base) ? run_encoder(&c, data.buf, &nans) : NULL;
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    return payload ? Py_BuildValue("Nn", payload, (Py_ssize_t)nans) : NULL;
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

static bool suits_grouping(const Py_buffer *data, int dtype, const Py_buffer *base) {
    return data->len == base->len && grouped_suits(dtype, (size_t)data->len);
}

static PyObject *estimate_grouped(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, base;
    int dtype;
    if (!PyArg_ParseTuple(args, "y*iy*", &data, &dtype, &base)) return NULL;
    double changed = 1;
    size_t size = (size_t)data.len;
    if (suits_grouping(&data, dtype, &base)) size = grouped_estimate(dtype, data.buf, base.buf, size, &changed);
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    return Py_BuildValue("nd", (Py_ssize_t)size, changed);
}

static PyObject *encode_grouped(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, base;
    int dtype;
    if (!PyArg_ParseTuple(args, "y*iy*", &data, &dtype, &base)) return NULL;
    const Kernels *k = kernels;
    Lease *scratch = lease_new(CHUNK_SCRATCH), *out = scratch ? lease_new(grouped_bound((size_t)data.len)) : NULL;
    size_t size = 0;
    if (out && suits_grouping(&data, dtype, &base))
        WITHOUT_GIL(data.len, size = grouped_encode(k, dtype, data.buf, base.buf, (size_t)data.len, scratch->bytes, out->bytes));
    PyObject *payload = !out ? NULL : size ? lease_result(out, size) : Py_NewRef(Py_None);
    Py_XDECREF(out);
    Py_XDECREF(scratch);
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    return payload;
}

static PyObject *to_narrow(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int dtype;
    if (!PyArg_ParseTuple(args, "y*i", &data, &dtype)) return NULL;
    size_t n = (size_t)data.len / 4;
    Lease *out = lease_new(2 * n);
    if (out) WITHOUT_GIL(data.len, narrow(dtype, data.buf, n, out->bytes));
    PyObject *result = out ? lease_result(out, 2 * n) : NULL;
    Py_XDECREF(out);
    PyBuffer_Release(&data);
    return result;
}

static PyObject *to_wide(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    size_t n = (size_t)data.len / 2;
    Lease *out = lease_new(4 * n);
    if (out) WITHOUT_GIL(data.len, widen_f16(data.buf, n, out->bytes));
    PyObject *result = out ? lease_result(out, 4 * n) : NULL;
    Py_XDECREF(out);
    PyBuffer_Release(&data);
    return result;
}

static Input input_of(const Py_buffer *buffer) { return (Input){buffer->buf, (const u8 *)buffer->buf + buffer->len}; }

static PyObject *scan_run(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer blocks, state;
    Py_ssize_t wanted, most;
    Scanned found;
    if (!PyArg_ParseTuple(args, "y*y*nn", &blocks, &state, &wanted, &most)) return NULL;
    WITHOUT_GIL(blocks.len, run_scan(input_of(&state), input_of(&blocks), (size_t)wanted, (size_t)most, &found));
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&state);
    return Py_BuildValue("nny#", (Py_ssize_t)found.used, (Py_ssize_t)found.content, found.state, (Py_ssize_t)found.state_size);
}

static PyObject *expand_run(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer blocks, state;
    unsigned zeros, most;
    if (!PyArg_ParseTuple(args, "y*y*II", &blocks, &state, &zeros, &most)) return NULL;
    Lease *scratch = lease_new(MAX_BLOCK), *bare = scratch ? lease_new((size_t)blocks.len) : NULL;
    Lease *out = bare ? lease_new((size_t)zeros + most) : NULL;
    PyObject *result = NULL;
    if (out) {
        Output content = {out->bytes + zeros, out->bytes + out->size}, skeleton = {bare->bytes, bare->bytes + bare->size};
        bool sound;
        memset(out->bytes, 0, zeros);
        WITHOUT_GIL(most, sound = run_expand(input_of(&state), input_of(&blocks), scratch->bytes, &content, &skeleton));
        if (!sound) PyErr_SetString(PyExc_ValueError, "its zstd blocks are malformed or cut short");
        else result = Py_BuildValue("Ny#", lease_result(out, (size_t)(content.at - out->bytes)), bare->bytes, (Py_ssize_t)(skeleton.at - bare->bytes));
    }
    Py_XDECREF(out);
    Py_XDECREF(bare);
    Py_XDECREF(scratch);
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&state);
    return result;
}

static PyObject *rebuild_run(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer skeleton, state, content;
    unsigned size;
    if (!PyArg_ParseTuple(args, "y*y*y*I", &skeleton, &state, &content, &size)) return NULL;
    Lease *scratch = lease_new(MAX_BLOCK), *out = scratch ? lease_new((size_t)size + RUN_SLACK) : NULL;
    PyObject *result = NULL;
    if (out) {
        Output blocks = {out->bytes, out->bytes + size};
        bool sound;
        WITHOUT_GIL(content.len, sound = run_rebuild(input_of(&state), input_of(&skeleton), input_of(&content), scratch->bytes, &blocks));
        if (!sound || blocks.at != blocks.end) PyErr_SetString(PyExc_ValueError, "its content does not fit its zstd blocks");
        else result = lease_result(out, size);
    }
    Py_XDECREF(out);
    Py_XDECREF(scratch);
    PyBuffer_Release(&skeleton);
    PyBuffer_Release(&state);
    PyBuffer_Release(&content);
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
    {"decode", decode, METH_VARARGS, NULL},
    {"estimate_grouped", estimate_grouped, METH_VARARGS, "A grouped delta's size, and the share of elements that changed."},
    {"encode_grouped", encode_grouped, METH_VARARGS, "A grouped delta, or None if the data does not suit one."},
    {"narrow", to_narrow, METH_VARARGS, "Round fp32 elements to the nearest bf16 or fp16, ties to even."},
    {"widen", to_wide, METH_VARARGS, "Convert fp16 elements to fp32."},
    {"scan_run", scan_run, METH_VARARGS, NULL},
    {"expand_run", expand_run, METH_VARARGS, NULL},
    {"rebuild_run", rebuild_run, METH_VARARGS, NULL},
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
