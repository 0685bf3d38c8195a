/* Recycled memory for results and scratch space. Every function needs the GIL, which is the pool's lock. */
#ifndef CKPTFS_POOL_H
#define CKPTFS_POOL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

typedef struct {
    PyObject_HEAD
    unsigned char *bytes;
    size_t size, capacity;
} Lease;

extern PyTypeObject LeaseType;

/* Uninitialised memory that goes back to the pool with its last reference. */
Lease *lease_new(size_t size);
/* The first `size` bytes as a read-only buffer. The caller keeps its reference. */
PyObject *lease_result(Lease *lease, size_t size);

#endif
