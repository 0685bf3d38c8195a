/* Reads many TLS records in one call, without the interpreter lock.
 *
 * Python's ssl module returns after each record of 16 KiB, so a download takes and drops the lock 60,000 times
 * a GB. This calls the same OpenSSL on the same connection, and leaves every error to that module's next read.
 */
#include <Python.h>

#include <dlfcn.h>

/* The start of PySSLSocket in CPython's Modules/_ssl.c, which no header declares. */
typedef struct {
    PyObject_HEAD
    PyObject *socket;
    void *ssl;
    PyObject *context;
} Connection;
#define LAYOUT_IS_KNOWN (PY_VERSION_HEX < 0x030F0000)

enum { RECEIVE_BYTES = 128 << 10 };

static int (*ssl_read)(void *, void *, size_t, size_t *);
static void (*set_read_ahead)(void *, int);
static void (*set_read_buffer)(void *, size_t);
static void (*clear_errors)(void);
static PyObject *connection_type;

static PyObject *read_into(PyObject *Py_UNUSED(module), PyObject *args) {
    Connection *connection;
    Py_buffer buffer;
    if (!connection_type) return PyLong_FromLong(0);
    if (!PyArg_ParseTuple(args, "O!w*", connection_type, &connection, &buffer)) return NULL;
    size_t done = 0, size = (size_t)buffer.len, count;
    Py_BEGIN_ALLOW_THREADS
    set_read_buffer(connection->ssl, RECEIVE_BYTES);
    set_read_ahead(connection->ssl, 1);
    while (done < size && ssl_read(connection->ssl, (char *)buffer.buf + done, size - done, &count)) done += count;
    set_read_ahead(connection->ssl, 0); /* Between bodies, callers poll the socket for what has arrived. */
    clear_errors();
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return PyLong_FromSize_t(done);
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type;
    const char *file;
    if (!PyArg_ParseTuple(args, "O!z", &PyType_Type, &type, &file)) return NULL;
    void *library = LAYOUT_IS_KNOWN ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library && (ssl_read = dlsym(library, "SSL_read_ex")) &&
        (set_read_ahead = dlsym(library, "SSL_set_read_ahead")) &&
        (set_read_buffer = dlsym(library, "SSL_set_default_read_buffer_len")) &&
        (clear_errors = dlsym(library, "ERR_clear_error")))
        connection_type = Py_NewRef(type);
    return PyBool_FromLong(connection_type != NULL);
}

static PyMethodDef methods[] = {
    {"attach", attach, METH_VARARGS, NULL},
    {"read_into", read_into, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ckptfs.remote.s3._records", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__records(void) { return PyModule_Create(&definition); }
