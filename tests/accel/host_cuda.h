// The part of CUDA C++ that the kernels use, for the host. host_device.cpp runs them.
#include <stddef.h>

#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("block_shared")))
#define __align__(n) alignas(n)

#pragma GCC visibility push(hidden)
struct Index { unsigned x, y; };
extern Index threadIdx, blockIdx;

// Returns how many threads voted yes.
int barrier(int line, bool vote);
void note_atomic(void *at, size_t size);
#pragma GCC visibility pop

#define __syncthreads() ((void)barrier(__LINE__, false))
#define __syncthreads_count(vote) barrier(__LINE__, vote)
#define __syncthreads_or(vote) (barrier(__LINE__, vote) > 0)

#define ATOMIC(NAME, T, RESULT)                                                                               \
    __attribute__((no_sanitize("thread"))) static inline void NAME(T *at, T value) {                          \
        if (CHECKED) note_atomic(at, sizeof(T));                                                              \
        *at = RESULT;                                                                                         \
    }
ATOMIC(atomicAdd, unsigned, *at + value)
ATOMIC(atomicAdd, unsigned long long, *at + value)
ATOMIC(atomicXor, unsigned, *at ^ value)
ATOMIC(atomicMin, unsigned, value < *at ? value : *at)
ATOMIC(atomicMax, unsigned, value > *at ? value : *at)

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __ffs(int x) { return __builtin_ffs(x); }

static inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int i = 0; i < 32; i++) reversed |= (x >> i & 1) << (31 - i);
    return reversed;
}
