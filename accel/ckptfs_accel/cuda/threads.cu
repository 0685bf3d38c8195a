/* What the threads of a block do together. All of them must make each of these calls. */

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define SHARED_WORK static __device__ __noinline__

INLINE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 pieces_of(u32 amount, u32 unit) { return (amount + unit - 1) / unit; }

struct Sums { u32 before, total; };

/* The sum of the values of the threads before this one, and of all. */
SHARED_WORK Sums add_up(u32 mine) {
    enum { ROW = 16 };
    __shared__ u32 values[THREADS], rows[THREADS / ROW];
    const u32 t = threadIdx.x, row = t / ROW;
    Sums sums = {0, 0};
    values[t] = mine;
    __syncthreads();
    for (u32 i = row * ROW; i < t; i++) sums.before += values[i];
    if (t % ROW == ROW - 1) rows[row] = sums.before + mine;
    __syncthreads();
    for (u32 r = 0; r < THREADS / ROW; r++) {
        if (r == row) sums.before += sums.total;
        sums.total += rows[r];
    }
    return sums;
}

/* Calls use(i, bytes[i]) for each i from `first` to before `end`, in steps. Loads go in bursts, since one at a
   time would each wait for memory. */
template <u32 STEP, typename Use> INLINE void for_bytes(const u8 *bytes, u32 first, u32 end, Use use) {
    enum { BURST = 8 };
    u32 i = first;
    for (; i + (BURST - 1) * STEP < end; i += BURST * STEP) {
        u8 burst[BURST];
#pragma unroll
        for (u32 j = 0; j < BURST; j++) burst[j] = bytes[i + j * STEP];
#pragma unroll
        for (u32 j = 0; j < BURST; j++) use(i + j * STEP, burst[j]);
    }
    for (; i < end; i += STEP) use(i, bytes[i]);
}

INLINE void copy_bytes(u8 *to, const u8 *from, u32 n) {
    for_bytes<THREADS>(from, threadIdx.x, n, [=](u32 i, u8 byte) { to[i] = byte; });
}
