// Runs kernels on the host, and finds what compute-sanitizer would.
//
// Each thread of a block is a coroutine that yields at a barrier. A checked build of the kernels is compiled with
// -fsanitize=thread and linked with the hooks below in place of that library, so each load and store comes here.
// A phase is the time from one of a block's barriers to the next. Two accesses to a byte race if they are in one
// phase and different threads, or in one launch and different blocks, unless both read or both are atomic.
#include <ucontext.h>

#include <cstdint>
#include <cstdio>

#define CHECKED 0
#include "host_cuda.h"
#define EXPORT extern "C" __attribute__((visibility("default")))

Index threadIdx, blockIdx;
extern "C" __attribute__((visibility("hidden"))) char __start_block_shared[], __stop_block_shared[], __ehdr_start[], _end[];

namespace {
enum { MAX_THREADS = 1024, MAX_SHARED = 48 << 10, STACK = 16 << 10, LEFT = -1 };
enum : uint16_t { SEVERAL = 0xffff, ATOMICALLY = 0xfffe };
enum Access { READ, WRITE, UPDATE };

struct Use { uint32_t phase; uint16_t thread; } __attribute__((packed));
struct Shadow { Use write, read; };
struct Thread { void *resume[5]; int line; bool started; };

using Kernel = void (*)(void *, void *);
Kernel kernel;
char *arena, *table;
size_t arena_size;
Shadow *arena_shadow, shared_shadow[MAX_SHARED];
uint32_t phase = 1, launch_began, block_began;
Thread threads[MAX_THREADS];
alignas(16) char stacks[MAX_THREADS][STACK];
void *scheduler[5];
int votes, tally;
char fault[200];

__attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }

// swapcontext makes a system call, and so is used only to start a thread.
__attribute__((noinline)) void change(void **from, void **to, ucontext_t *start = nullptr) {
    if (__builtin_setjmp(from)) return;
    if (start) setcontext(start);
    jump(to);
}

void fail(const char *what) {
    snprintf(fault, sizeof fault, "%s, in thread %u of block (%u, %u) after the barrier on line %d", what, threadIdx.x,
             blockIdx.x, blockIdx.y, threads[threadIdx.x].line);
    threads[threadIdx.x].started = false;
    jump(scheduler);
}

void run_thread() {
    for (;;) {
        kernel(arena, table);
        barrier(LEFT, false);
    }
}

void resume(unsigned t) {
    threadIdx.x = t;
    if (threads[t].started) return change(scheduler, threads[t].resume);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[t], 0, STACK};
    makecontext(&start, run_thread, 0);
    threads[t].started = true;
    change(scheduler, nullptr, &start);
}

// The order in which threads resume changes, so that even an unchecked build goes wrong without a barrier.
void run_block(unsigned size) {
    block_began = phase + 1;
    do {
        phase++, tally = votes, votes = 0;
        for (unsigned t = 0; t < size && !*fault; t++) resume(phase % 3 ? size - 1 - t : t);
        for (unsigned t = 1; t < size && !*fault; t++)
            if (threads[t].line != threads[0].line)
                snprintf(fault, sizeof fault, "threads diverged, to lines %d and %d", threads[0].line, threads[t].line);
    } while (!*fault && threads[0].line != LEFT);
}

inline void check(const void *address, size_t size, Access access) {
    const char *at = (const char *)address;
    if (size_t(at - stacks[threadIdx.x]) < STACK) return;
    const bool global = at >= arena && at + size <= arena + arena_size;
    if (!global && (at < __start_block_shared || at + size > __stop_block_shared)) {
        const bool constant = at >= __ehdr_start && at < _end && size_t(at - stacks[0]) >= sizeof stacks;
        if (access != READ || !constant) fail("an access out of bounds");
        return;
    }
    Shadow *shadow = global ? arena_shadow + (at - arena) : shared_shadow + (at - __start_block_shared);
    const uint16_t me = access == UPDATE ? uint16_t(ATOMICALLY) : uint16_t(threadIdx.x);
    const auto is_elsewhere = [&](Use use) { return global && use.phase >= launch_began && use.phase < block_began; };
    const auto races = [&](Use use) { return is_elsewhere(use) || (use.phase == phase && use.thread != me); };
    for (Shadow *byte = shadow; byte < shadow + size; byte++) {
        if (access != WRITE && byte->write.phase < (global ? 1 : block_began)) fail("a read of what was never written");
        if (races(byte->write) && !(access == UPDATE && byte->write.thread == ATOMICALLY)) fail("a race with a write");
        if (access != READ && races(byte->read)) fail("a race with a read");
        Use &use = access == READ ? byte->read : byte->write;
        if (!is_elsewhere(use)) use = {phase, use.phase == phase && use.thread != me ? uint16_t(SEVERAL) : me};
    }
}
}  // namespace

int barrier(int line, bool vote) {
    Thread &me = threads[threadIdx.x];
    me.line = line, votes += vote;
    change(me.resume, scheduler);
    return tally;
}

void note_atomic(void *at, size_t size) {
    if (uintptr_t(at) % size) fail("a misaligned access");
    check(at, size, UPDATE);
}

extern "C" {
#define HOOKS(N)                                                                                              \
    void __tsan_read##N(void *at) { check(at, N, READ); }                                                     \
    void __tsan_write##N(void *at) { check(at, N, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *at, size_t size) { check(at, size, READ); }
void __tsan_write_range(void *at, size_t size) { check(at, size, WRITE); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }
void __ubsan_handle_out_of_bounds() { fail("an index out of bounds"); }
void __ubsan_handle_shift_out_of_bounds() { fail("a shift that a GPU would do otherwise"); }
}

EXPORT size_t shadow_bytes() { return sizeof(Shadow); }

// A copy or a memset has written these bytes.
EXPORT void note_written(Shadow *shadow, size_t offset, size_t size) {
    for (size_t i = offset; i < offset + size; i++) shadow[i].write = {1, 0};
}

// Returns what went wrong, or "".
EXPORT const char *launch(Kernel function, unsigned x, unsigned y, unsigned size, char *first, char *second,
                          size_t bytes, Shadow *shadow) {
    if (__stop_block_shared - __start_block_shared > MAX_SHARED) return "too much shared memory";
    if (*fault)
        for (Thread &thread : threads) thread.started = false;
    kernel = function, arena = first, table = second, arena_size = bytes, arena_shadow = shadow;
    *fault = 0, launch_began = phase + 1;
    for (blockIdx.x = x; blockIdx.x-- && !*fault;)
        for (blockIdx.y = 0; blockIdx.y < y && !*fault; blockIdx.y++) run_block(size);
    return fault;
}
