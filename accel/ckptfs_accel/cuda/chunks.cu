/* Chunks to payloads, in four kernels: split_planes, code_planes, join_planes and sum_payloads.
   The grid's y picks a chunk, and its x a part. A thread block that is past its chunk's last part leaves at once. */

/* Offsets are from the arena's start. tables.py packs these, and reads the answers. */
struct Chunk {
    u32 data, base;  /* of the first whole element; a grid's base is the grid */
    u32 planes;      /* block by block, and within a block plane by plane */
    u32 coded;       /* the same, after the grid's two, each with one more byte */
    u32 spare;       /* as long as `coded` */
    u32 sizes;       /* of each coded plane */
    u32 payloads;    /* of the whole batch, one after another */
    u32 answer;
    u32 elements, dtype, codec;
    u32 period;      /* of the grid */
    u32 head_size;
    u8 head[20];     /* what comes before the first coded plane */
};

/* These start at zero. The length leaves out the head. */
struct Answer { u32 start, length, nans, crc; };

enum { SHARE = BLOCK / 8 /* elements that a thread block splits */ };

#define ELEMENT_OVERLOADS(T)                                                                                  \
    INLINE T residual(int map, T x, T base) { return residual_##T(map, x, base); }                            \
    INLINE int is_nan(T x, T above) { return is_nan_##T(x, above); }
ELEMENT_OVERLOADS(u8)
ELEMENT_OVERLOADS(u16)
ELEMENT_OVERLOADS(u32)
ELEMENT_OVERLOADS(u64)

INLINE Answer &answer_of(u8 *arena, const Chunk &c) { return *(Answer *)(arena + c.answer); }

/* Elements are out of line after a cut that fell inside one. */
template <typename T> INLINE T element_at(const u8 *arena, u32 start, u32 element) {
    if (start % sizeof(T) == 0) return ((const T *)(arena + start))[element];
    T value = 0;
    for (u32 p = 0; p < sizeof(T); p++) value |= (T)((T)arena[start + element * sizeof(T) + p] << 8 * p);
    return value;
}

template <typename T> INLINE T base_element(const u8 *arena, const Chunk &c, u32 element) {
    if (c.codec == DELTA) return element_at<T>(arena, c.base, element);
    if (c.codec != GRID) return 0;
    const u8 *rows = arena + c.base + GRID_HEADER, *columns = rows + grid_groups(c.elements);
    const u32 top = grid_prediction(element_at<u16>(arena, c.base, 1), rows[element / GROUP], columns[element % c.period]);
    return (T)(top << (sizeof(T) == 4 ? 16 : 0));
}

template <typename T> INLINE u32 split(u8 *arena, const Chunk &c, u32 start) {
    const int map = element_map(c.dtype, c.codec);
    const T nan_above = (T)dtype_nan_above(c.dtype);
    const u32 first = start / BLOCK * BLOCK, n = smaller(c.elements - first, BLOCK);
    u8 *planes = arena + c.planes + first * sizeof(T);
    u32 nans = 0;
    for (u32 i = start + threadIdx.x; i < smaller(start + SHARE, c.elements); i += THREADS) {
        const T x = element_at<T>(arena, c.data, i);
        const T r = map == MAP_PAIR ? (T)pair_residual((u32)x, element_at<u16>(arena, c.base, i))
                                    : residual(map, x, base_element<T>(arena, c, i));
        nans += is_nan(x, nan_above);
        for (u32 p = 0; p < sizeof(T); p++) planes[p * n + i - first] = (u8)(r >> 8 * p);
    }
    return nans;
}

/* After this, the data and the bases are not needed, and their place is used again. */
KERNEL split_planes(u8 *arena, const Chunk *chunks) {
    const Chunk c = chunks[blockIdx.y];
    const u32 width = dtype_width(c.dtype), start = blockIdx.x * SHARE;
    if (start >= c.elements) return;
    const u32 nans = width == 1   ? split<u8>(arena, c, start)
                     : width == 2 ? split<u16>(arena, c, start)
                     : width == 4 ? split<u32>(arena, c, start)
                                  : split<u64>(arena, c, start);
    if (nans) atomicAdd(&answer_of(arena, c).nans, nans);
}

/* `slot` is its offset in `coded` and in `spare`. One past the chunk's last has no bytes. */
struct Plane { u32 source, n, slot; };

INLINE Plane plane_of(const Chunk &c, u32 index) {
    const u32 width = dtype_width(c.dtype), groups = (u32)grid_groups(c.elements);
    u32 slot = index;
    if (c.codec == GRID) {
        if (index < 2) return {c.base + GRID_HEADER + index * groups, index ? c.period : groups, slot + index * groups};
        index -= 2;
        slot += groups + c.period;
    }
    const u32 first = smaller(index / width * BLOCK, c.elements), n = smaller(c.elements - first, BLOCK);
    const u32 offset = first * width + index % width * n;
    return {c.planes + offset, n, slot + offset};
}

KERNEL code_planes(u8 *arena, const Chunk *chunks) {
    __shared__ u8 nest[NEST_BYTES];
    const Chunk &c = chunks[blockIdx.y];
    const Plane plane = plane_of(c, blockIdx.x);
    if (!plane.n) return;
    u8 *out = arena + c.coded + plane.slot;
    const u32 size = write_plane<0>(arena + plane.source, plane.n, nest, arena + c.spare + plane.slot, out, out + 1 + plane.n);
    if (threadIdx.x == 0) {
        ((u32 *)(arena + c.sizes))[blockIdx.x] = size;
        atomicAdd(&answer_of(arena, c).length, size);
    }
}

/* Moves the coded planes together, so that one copy brings back the batch's payloads and nothing else. */
KERNEL join_planes(u8 *arena, const Chunk *chunks) {
    const Chunk &c = chunks[blockIdx.y];
    const Plane plane = plane_of(c, blockIdx.x);
    if (!plane.n) return;
    const u32 t = threadIdx.x, *sizes = (const u32 *)(arena + c.sizes);
    u32 earlier = 0;
    for (u32 i = t; i < blockIdx.y; i += THREADS) earlier += chunks[i].head_size + answer_of(arena, chunks[i]).length;
    for (u32 i = t; i < blockIdx.x; i += THREADS) earlier += sizes[i];
    const u32 at = c.payloads + add_up(earlier).total;
    copy_bytes(arena + at + c.head_size, arena + c.coded + plane.slot, sizes[blockIdx.x]);
    if (blockIdx.x == 0 && t < c.head_size) arena[at + t] = c.head[t];
    if (blockIdx.x == 0 && t == 0) answer_of(arena, c).start = at;
}

/* The product of two polynomials modulo CRC-32's, with the constant term in the top bit. */
INLINE u32 crc_product(u32 a, u32 b) {
    u32 product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? 0xedb88320u : 0))
        if (a >> 31) product ^= b;
    return product;
}

/* A CRC is linear. Each thread takes a stretch, counted from the payload's end, and multiplies its remainder by
   the power of x that moves it there. The host inverts the sum. */
KERNEL sum_payloads(u8 *arena, const Chunk *chunks) {
    __shared__ u32 table[256], sum;
    Answer &answer = answer_of(arena, chunks[blockIdx.y]);
    const u32 t = threadIdx.x, size = chunks[blockIdx.y].head_size + answer.length;
    const u32 after = (blockIdx.x * THREADS + t) * CRC_STRETCH;
    if (blockIdx.x * THREADS * CRC_STRETCH >= size) return;
    table[t] = CRC_OF_BYTE[t];
    if (t == 0) sum = 0;
    __syncthreads();
    if (after < size) {
        const u32 end = size - after, first = end - smaller(end, CRC_STRETCH);
        u32 crc = first ? 0 : ~0u;
        for_bytes<1>(arena + answer.start, first, end, [&](u32, u8 byte) { crc = crc >> 8 ^ table[(u8)crc ^ byte]; });
        atomicXor(&sum, crc_product(crc, CRC_PAST_STRETCHES[t]));
    }
    __syncthreads();
    if (t == 0) atomicXor(&answer.crc, crc_product(sum, CRC_PAST_TILES[blockIdx.x]));
}
