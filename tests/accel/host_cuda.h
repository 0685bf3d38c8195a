// Enough of CUDA to run the kernels on the host. Each thread of a block is a coroutine that yields at
// __syncthreads. The order in which they resume alternates, so a missing barrier gives wrong results.
#include <ucontext.h>

#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) alignas(n)

struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, gridDim;

static unsigned atomicAdd(unsigned *at, unsigned value) { return (*at += value) - value; }

namespace host {
enum { MAX_THREADS = 1024, STACK = 32 << 10 };
using Kernel = void (*)(void *, void *);
static ucontext_t scheduler, threads[MAX_THREADS];
static char stacks[MAX_THREADS][STACK];
static Kernel kernel;
static void *arguments[2];
static unsigned finished;

static void run_thread() {
    kernel(arguments[0], arguments[1]);
    finished++;
}

// False if some threads left while others waited at a barrier.
static bool run_block(unsigned size) {
    for (unsigned t = 0; t < size; t++) {
        if (!threads[t].uc_link) getcontext(&threads[t]);
        threads[t].uc_stack = {stacks[t], 0, STACK};
        threads[t].uc_link = &scheduler;
        makecontext(&threads[t], run_thread, 0);
    }
    finished = 0;
    for (unsigned phase = blockIdx.x; !finished; phase++) {
        for (unsigned t = 0; t < size; t++) {
            threadIdx.x = phase % 3 ? size - 1 - t : t;
            swapcontext(&scheduler, &threads[threadIdx.x]);
        }
    }
    return finished == size;
}
}  // namespace host

static void __syncthreads() { swapcontext(&host::threads[threadIdx.x], &host::scheduler); }

extern "C" bool launch(host::Kernel kernel, unsigned x, unsigned y, unsigned threads, void *first, void *second) {
    if (threads > host::MAX_THREADS) return false;
    host::kernel = kernel;
    host::arguments[0] = first;
    host::arguments[1] = second;
    gridDim = {x, y};
    for (blockIdx.x = x; blockIdx.x--;)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            if (!host::run_block(threads)) return false;
    return true;
}
