/* Residuals, byte planes, their histograms and the NaN count, for many blocks at once.
   The grid's x picks a block of the stream, and its y one of the thread blocks that share it. */

/* Offsets are from the arena's start. data, base and nans are the chunk's; planes and counts are this block's,
   which is `n` of the chunk's `total` elements from `first`. batches.py packs these. */
struct Block { u32 data, base, planes, counts, nans, first, n, total, dtype, codec; };

#define ELEMENT_OVERLOADS(T)                                                                                  \
    INLINE T residual(int map, T x, T base) { return residual_##T(map, x, base); }                            \
    INLINE int is_nan(T x, T above) { return is_nan_##T(x, above); }
ELEMENT_OVERLOADS(u8)
ELEMENT_OVERLOADS(u16)
ELEMENT_OVERLOADS(u32)
ELEMENT_OVERLOADS(u64)

template <typename T> INLINE T base_element(const u8 *base, const Block &block, u32 element) {
    if (block.codec == DELTA) return ((const T *)base)[element];
    if (block.codec != GRID) return 0;
    const u16 period = ((const u16 *)base)[0], level = ((const u16 *)base)[1];
    const u8 *rows = base + GRID_HEADER, *columns = rows + grid_groups(block.total);
    return (T)((u32)grid_prediction(level, rows[element / GROUP], columns[element % period]) << (sizeof(T) == 4 ? 16 : 0));
}

template <typename T> INLINE u32 split(u8 *arena, const Block &block, u32 *counts) {
    const int map = element_map(block.dtype, block.codec);
    const T nan_above = (T)dtype_nan_above(block.dtype);
    const u8 *base = arena + block.base;
    u32 nans = 0;
    for (u32 i = blockIdx.y * THREADS + threadIdx.x; i < block.n; i += gridDim.y * THREADS) {
        const u32 element = block.first + i;
        const T x = ((const T *)(arena + block.data))[element];
        const T r = map == MAP_PAIR ? (T)pair_residual((u32)x, ((const u16 *)base)[element])
                                    : residual(map, x, base_element<T>(base, block, element));
        nans += is_nan(x, nan_above);
        for (u32 p = 0; p < sizeof(T); p++) {
            const u8 byte = (u8)(r >> 8 * p);
            arena[block.planes + p * block.n + i] = byte;
            atomicAdd(&counts[p * 256 + byte], 1u);
        }
    }
    return nans;
}

/* Adds to the counts and the NaN count, which start at zero. */
extern "C" __global__ void split_planes(u8 *arena, const Block *blocks) {
    __shared__ u32 counts[8 * 256];
    const Block block = blocks[blockIdx.x];
    const u32 width = dtype_width(block.dtype);
    for (u32 i = threadIdx.x; i < width * 256; i += THREADS) counts[i] = 0;
    __syncthreads();
    const u32 nans = width == 1   ? split<u8>(arena, block, counts)
                     : width == 2 ? split<u16>(arena, block, counts)
                     : width == 4 ? split<u32>(arena, block, counts)
                                  : split<u64>(arena, block, counts);
    if (nans) atomicAdd((u32 *)(arena + block.nans), nans);
    __syncthreads();
    for (u32 i = threadIdx.x; i < width * 256; i += THREADS)
        if (counts[i]) atomicAdd((u32 *)(arena + block.counts) + i, counts[i]);
}
