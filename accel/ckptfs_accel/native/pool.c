/* malloc hands chunk-sized blocks back to the kernel, and faulting them in again costs more than coding them. */
#include "pool.h"

#include <stdlib.h>

enum { STEP = 128 << 10, CLASSES = 40, MAX_IDLE = 64 << 20 };

#define POOLED(size) ((size) >= STEP && (size) <= (size_t)STEP * (CLASSES - 1))

/* The sanitizer is told how much of a block is in use, so that it sees overruns and stale pointers. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define IN_USE(block, size, capacity) (ASAN_POISON_MEMORY_REGION(block, capacity), ASAN_UNPOISON_MEMORY_REGION(block, size))
#else
#define IN_USE(block, size, capacity) ((void)0)
#endif

static void *idle[CLASSES]; /* by capacity / STEP; a block starts with the address of the next */
static size_t idle_bytes;

static void *pop(size_t class) {
    void *block = idle[class];
    idle[class] = *(void **)block;
    idle_bytes -= class * STEP;
    return block;
}

static void *acquire(size_t capacity) {
    if (!POOLED(capacity)) return malloc(capacity ? capacity : 1);
    return idle[capacity / STEP] ? pop(capacity / STEP) : aligned_alloc(64, capacity);
}

static void release(void *block, size_t capacity) {
    if (!block || !POOLED(capacity)) {
        free(block);
        return;
    }
    /* Make room in turn from every size, so that sizes no longer in use cannot hold the pool. */
    static size_t victim;
    for (; idle_bytes + capacity > MAX_IDLE; victim = (victim + 1) % CLASSES)
        if (idle[victim]) free(pop(victim));
    IN_USE(block, sizeof(void *), capacity);
    *(void **)block = idle[capacity / STEP];
    idle[capacity / STEP] = block;
    idle_bytes += capacity;
}

static void lease_dealloc(PyObject *self) {
    release(((Lease *)self)->bytes, ((Lease *)self)->capacity);
    PyObject_Free(self);
}

static int lease_buffer(PyObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, self, ((Lease *)self)->bytes, (Py_ssize_t)((Lease *)self)->size, 1, flags);
}

PyTypeObject LeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "ckptfs_accel._native.Lease",
    .tp_basicsize = sizeof(Lease),
    .tp_dealloc = lease_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = lease_buffer},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

Lease *lease_new(size_t size) {
    Lease *lease = PyObject_New(Lease, &LeaseType);
    if (!lease) return NULL;
    lease->size = size;
    lease->capacity = POOLED(size) ? (size + STEP - 1) / STEP * STEP : size;
    if (!(lease->bytes = acquire(lease->capacity))) {
        Py_DECREF(lease);
        return (Lease *)PyErr_NoMemory();
    }
    IN_USE(lease->bytes, size, lease->capacity);
    return lease;
}

PyObject *lease_result(Lease *lease, size_t size) {
    /* A result never keeps more than twice its size alive. */
    if (size < STEP || size < lease->capacity / 2) return PyBytes_FromStringAndSize((char *)lease->bytes, (Py_ssize_t)size);
    lease->size = size;
    return PyMemoryView_FromObject((PyObject *)lease);
}
