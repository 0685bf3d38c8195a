/* The inner loops, as plain C that compilers turn into vector code. kernels.c builds them per instruction set. */
#include "codec.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define PLANE_LOOPS(T)                                                                                        \
    INLINE u32 split_##T(int map, T nan_above, const u8 *restrict data, const u8 *restrict base, size_t n,    \
                         u8 *restrict planes) {                                                               \
        u32 nans = 0;                                                                                         \
        INDEPENDENT for (size_t i = 0; i < n; i++) {                                                          \
            T x = load_##T(data + i * sizeof(T));                                                             \
            T r = map == MAP_PAIR ? (T)pair_residual((u32)x, load_u16(base + i * 2))                          \
                                  : residual_##T(map, x, map >= MAP_INT_DELTA ? load_##T(base + i * sizeof(T)) : 0); \
            nans += is_nan_##T(x, nan_above);                                                                 \
            for (size_t p = 0; p < sizeof(T); p++) planes[p * n + i] = (u8)(r >> 8 * p);                      \
        }                                                                                                     \
        return nans;                                                                                          \
    }                                                                                                         \
    INLINE void merge_##T(int map, const u8 *const *planes, const u8 *restrict base, size_t n,                \
                          u8 *restrict data) {                                                                \
        const u8 *plane[sizeof(T)];                                                                           \
        for (size_t p = 0; p < sizeof(T); p++) plane[p] = planes[p];                                          \
        INDEPENDENT for (size_t i = 0; i < n; i++) {                                                          \
            T r = 0;                                                                                          \
            for (size_t p = 0; p < sizeof(T); p++) r |= (T)((T)plane[p][i] << 8 * p);                         \
            T x = map == MAP_PAIR ? (T)pair_restore((u32)r, load_u16(base + i * 2))                           \
                                  : restore_##T(map, r, map >= MAP_INT_DELTA ? load_##T(base + i * sizeof(T)) : 0); \
            store_##T(data + i * sizeof(T), x);                                                               \
        }                                                                                                     \
    }

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

PLANE_LOOPS(u8)
PLANE_LOOPS(u16)
PLANE_LOOPS(u32)
PLANE_LOOPS(u64)

/* Expands CALL(type, map) with both as constants, so that no loop has a branch in it. */
#define BY_MAP(CALL, T)                                                                                       \
    switch (map) {                                                                                            \
    case MAP_PLAIN: CALL(T, MAP_PLAIN); break;                                                                \
    case MAP_ROTATE: CALL(T, MAP_ROTATE); break;                                                              \
    case MAP_INT_DELTA: CALL(T, MAP_INT_DELTA); break;                                                        \
    default: CALL(T, MAP_FLOAT_DELTA);                                                                        \
    }
#define BY_TYPE_AND_MAP(CALL)                                                                                 \
    if (map == MAP_PAIR) CALL(u32, MAP_PAIR);                                                                 \
    else if (dtype_width(dtype) == 1) BY_MAP(CALL, u8)                                                        \
    else if (dtype_width(dtype) == 2) BY_MAP(CALL, u16)                                                       \
    else if (dtype_width(dtype) == 4) BY_MAP(CALL, u32)                                                       \
    else BY_MAP(CALL, u64)

INLINE u32 split(int dtype, int map, const u8 *data, const u8 *base, size_t n, u8 *planes) {
    u32 nans;
#define SPLIT(T, MAP) nans = split_##T(MAP, (T)dtype_nan_above(dtype), data, base, n, planes)
    BY_TYPE_AND_MAP(SPLIT)
    return nans;
}

INLINE void merge(int dtype, int map, const u8 *const *planes, const u8 *base, size_t n, u8 *data) {
#define MERGE(T, MAP) merge_##T(MAP, planes, base, n, data)
    BY_TYPE_AND_MAP(MERGE)
}

enum { BURST = 5 }; /* codes between two accesses to a bit stream */

typedef struct {
    u8 *out;
    u64 word, used; /* under 8 bits that are already stored at `out` */
} BitWriter;

/* Appends the codes of 1 to BURST symbols, LANES apart. An entry has its code at the top and its length at the
   bottom, so it serves whole as shift count, bits and summand; what it spoils is below the 55 bits that count. */
INLINE void write_burst(BitWriter *w, const u64 *entries, const u8 *symbols, size_t n) {
    u64 codes = 0, length = 0;
    for (size_t j = 0; j < n; j++) {
        u64 entry = entries[symbols[j * LANES]];
        codes = codes >> (entry & 63) | entry;
        length += entry;
    }
    w->word |= codes >> (-length & 63) << w->used;
    w->used += (u8)length;
    store_u64(w->out, w->word);
    w->out += w->used >> 3;
    w->word >>= w->used & 56;
    w->used &= 7;
}

/* Codes every LANES-th symbol. Returns the stream's end; up to 8 bytes past it are written over. */
INLINE u8 *write_lane(const u64 *entries, const u8 *symbols, size_t lane, size_t n, u8 *out) {
    BitWriter w = {out, 0, 0};
    size_t i = lane;
    for (; i + (BURST - 1) * LANES < n; i += BURST * LANES) write_burst(&w, entries, symbols + i, BURST);
    for (; i < n; i += LANES) write_burst(&w, entries, symbols + i, 1);
    return w.out + (w.used > 0);
}

/* Decodes n symbols from the lanes that start at bit[lane] of `in`, and moves those positions on.
   A table entry is symbol << 8 | length. Bits past `size` read as zero; the caller checks where lanes end. */
INLINE void read_lanes(const u16 *table, const u8 *in, size_t size, size_t *bit, size_t n, u8 *restrict out) {
    const u64 index = (1 << MAX_CODE) - 1;
    size_t i = 0;
    for (;;) {
        size_t furthest = 0;
        for (size_t lane = 0; lane < LANES; lane++)
            if (bit[lane] / 8 > furthest) furthest = bit[lane] / 8;
        /* A burst moves a lane on by under 7 bytes, and loads 8. */
        size_t bursts = furthest + 8 < size ? MIN((size - furthest - 8) / 7, (n - i) / (BURST * LANES)) : 0;
        if (!bursts) break;
        for (; bursts; bursts--, i += BURST * LANES) {
            u64 word[LANES]; /* the top bit is a marker: how far it has moved is how much was read */
            _Pragma("GCC unroll 8") for (size_t lane = 0; lane < LANES; lane++)
                word[lane] = load_u64(in + bit[lane] / 8) >> bit[lane] % 8 | 1ull << 63;
            _Pragma("GCC unroll 40") for (size_t j = 0; j < BURST * LANES; j++) {
                u32 entry = table[word[j % LANES] & index];
                word[j % LANES] >>= entry & 63;
                *(volatile u8 *)(out + i + j) = (u8)(entry >> 8); /* or compilers gather these, slowly */
            }
            _Pragma("GCC unroll 8") for (size_t lane = 0; lane < LANES; lane++)
                ((volatile size_t *)bit)[lane] += (size_t)__builtin_clzll(word[lane]);
        }
    }
    for (; i < n; i++) {
        size_t *at = &bit[i % LANES];
        u32 word = 0;
        for (size_t j = 0; j < 3 && *at / 8 + j < size; j++) word |= (u32)in[*at / 8 + j] << 8 * j;
        u32 entry = table[word >> *at % 8 & index];
        *at += entry & 63;
        out[i] = (u8)(entry >> 8);
    }
}

/* Bit i says whether byte i of 64 differs from `common`. */
INLINE u64 differing(const u8 *bytes, u8 common) {
    u64 mask = 0;
#ifdef __SSE2__
    for (size_t j = 0; j < 64; j += 16) {
        __m128i same = _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)(bytes + j)), _mm_set1_epi8((char)common));
        mask |= (u64)(u16)~_mm_movemask_epi8(same) << j;
    }
#else
    const u64 ones = 0x0101010101010101ull, low = 0x7f * ones;
    for (size_t j = 0; j < 64; j += 8) {
        u64 x = load_u64(bytes + j) ^ common * ones;
        mask |= ((((x & low) + low) | x) & ~low) * 0x0002040810204081ull >> 56 << j;
    }
#endif
    return mask;
}

/* Bit i is that bit of byte i of 64. */
INLINE u64 bit_of_each(const u8 *bytes, int bit) {
    u64 mask = 0;
#ifdef __SSE2__
    for (size_t j = 0; j < 64; j += 16)
        mask |= (u64)(u16)_mm_movemask_epi8(_mm_slli_epi16(_mm_loadu_si128((const __m128i *)(bytes + j)), 7 - bit)) << j;
#else
    for (size_t j = 0; j < 64; j += 8) mask |= (load_u64(bytes + j) >> bit & 0x0101010101010101ull) * 0x0102040810204080ull >> 56 << j;
#endif
    return mask;
}

/* Marks the bytes that differ from `common` and moves them together. Returns how many there are. */
INLINE size_t compact(const u8 *plane, size_t n, u8 common, u8 *mask, u8 *others) {
    size_t count = 0, i = 0;
    for (; i + 64 <= n; i += 64) {
        u64 bits = differing(plane + i, common);
        store_u64(mask + i / 8, bits);
        if (bits == ~0ull) {
            memcpy(others + count, plane + i, 64);
            count += 64;
        } else {
            for (; bits; bits &= bits - 1) others[count++] = plane[i + (size_t)__builtin_ctzll(bits)];
        }
    }
    memset(mask + i / 8, 0, (n - i + 7) / 8);
    for (; i < n; i++) {
        if (plane[i] == common) continue;
        mask[i / 8] |= (u8)(1 << i % 8);
        others[count++] = plane[i];
    }
    return count;
}

INLINE size_t count_bits(const u8 *mask, size_t size) {
    size_t count = 0, i = 0;
    for (; i + 8 <= size; i += 8) count += (size_t)__builtin_popcountll(load_u64(mask + i));
    for (; i < size; i++) count += (size_t)__builtin_popcount(mask[i]);
    return count;
}

INLINE void expand(const u8 *mask, const u8 *others, u8 common, size_t n, u8 *plane) {
    size_t i = 0;
    memset(plane, common, n);
    for (; i + 64 <= n; i += 64) {
        u64 bits = load_u64(mask + i / 8);
        if (bits == ~0ull) {
            memcpy(plane + i, others, 64);
            others += 64;
        } else {
            for (; bits; bits &= bits - 1) plane[i + (size_t)__builtin_ctzll(bits)] = *others++;
        }
    }
    for (; i < n; i++)
        if (mask[i / 8] >> i % 8 & 1) plane[i] = *others++;
}
