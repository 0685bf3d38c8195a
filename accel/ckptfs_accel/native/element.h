/* What happens to one element. Compiled as C for the CPU and as CUDA C++ for the GPU, so it includes nothing. */
#ifndef CKPTFS_ELEMENT_H
#define CKPTFS_ELEMENT_H

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

/* These numbers are stored in the remote. types.py has the same ones. */
enum { BYTES, F64, F32, BF16, F16, F8_E4M3, F8_E5M2, I8, I16, I32, I64, WORD16, WORD32, WORD64, DTYPES };
enum { PLANES = 2, DELTA, PAIR, GRID /* stored as PLANES, with a flag in the payload */ };

/* Elements in a block. Blocks are coded independently, and one fits a core's second-level cache. */
enum { BLOCK = 1 << 16 };

/* The reversible maps from an element to its residual, whose bytes are then coded plane by plane. */
enum { MAP_PLAIN, MAP_ROTATE, MAP_INT_DELTA, MAP_FLOAT_DELTA, MAP_PAIR };

INLINE u32 dtype_width(int dtype) {
    switch (dtype) {
    case F64: case I64: case WORD64: return 8;
    case F32: case I32: case WORD32: return 4;
    case BF16: case F16: case I16: case WORD16: return 2;
    default: return 1;
    }
}

/* An element is a NaN when its bits, less the sign, exceed this. Nothing does in a type not known to be a float. */
INLINE u64 dtype_nan_above(int dtype) {
    switch (dtype) {
    case F64: return 0x7ff0000000000000ull;
    case F32: return 0x7f800000;
    case BF16: return 0x7f80;
    case F16: return 0x7c00;
    case F8_E4M3: return 0x7e;
    case F8_E5M2: return 0x7c;
    default: return ~0ull;
    }
}

INLINE int element_map(int dtype, int codec) {
    int integer = dtype == BYTES || (dtype >= I8 && dtype <= I64);
    if (codec == PAIR) return MAP_PAIR;
    if (codec == GRID) return MAP_INT_DELTA;
    if (codec == DELTA) return integer ? MAP_INT_DELTA : MAP_FLOAT_DELTA;
    return integer ? MAP_PLAIN : MAP_ROTATE;
}

/* Each width gets its own functions so that vector lanes are no wider than the element. */
#define ELEMENT_FUNCTIONS(T, BITS)                                                                            \
    INLINE T spread_sign_##T(T x) { return (T)(0 - (x >> (BITS - 1))); }                                      \
    /* A float's bits as a two's-complement integer in the same order. It is its own inverse. */              \
    INLINE T ordered_##T(T x) { return (T)(x ^ (spread_sign_##T(x) >> 1)); }                                  \
    INLINE T zigzag_##T(T d) { return (T)((T)(d << 1) ^ spread_sign_##T(d)); }                                \
    INLINE T unzigzag_##T(T z) { return (T)((z >> 1) ^ (T)(0 - (z & 1))); }                                   \
    INLINE int is_nan_##T(T x, T above) { return (T)(x & ((T)~0ull >> 1)) > above; }                          \
    INLINE T residual_##T(int map, T x, T base) {                                                             \
        switch (map) {                                                                                        \
        case MAP_ROTATE: return (T)(x << 1 | x >> (BITS - 1));                                                \
        case MAP_INT_DELTA: return zigzag_##T((T)(x - base));                                                 \
        case MAP_FLOAT_DELTA: return zigzag_##T((T)(ordered_##T(x) - ordered_##T(base)));                     \
        default: return x;                                                                                    \
        }                                                                                                     \
    }                                                                                                         \
    INLINE T restore_##T(int map, T r, T base) {                                                              \
        switch (map) {                                                                                        \
        case MAP_ROTATE: return (T)(r >> 1 | r << (BITS - 1));                                                \
        case MAP_INT_DELTA: return (T)(base + unzigzag_##T(r));                                               \
        case MAP_FLOAT_DELTA: return ordered_##T((T)(ordered_##T(base) + unzigzag_##T(r)));                   \
        default: return r;                                                                                    \
        }                                                                                                     \
    }

ELEMENT_FUNCTIONS(u8, 8)
ELEMENT_FUNCTIONS(u16, 16)
ELEMENT_FUNCTIONS(u32, 32)
ELEMENT_FUNCTIONS(u64, 64)

/* An fp32 master keeps its low half. Its high half becomes the error of predicting it from the bf16 copy,
   which is zero but for exceptions: ties, NaNs, or a copy that was not rounded to nearest. */
INLINE u16 pair_prediction(u16 low, u16 twin) { return (u16)(twin - (low > 0x8000)); }

INLINE u32 pair_residual(u32 x, u16 twin) {
    u16 low = (u16)x;
    return (u32)zigzag_u16((u16)((x >> 16) - pair_prediction(low, twin))) << 16 | low;
}

INLINE u32 pair_restore(u32 r, u16 twin) {
    u16 low = (u16)r;
    return (u32)(u16)(pair_prediction(low, twin) + unzigzag_u16((u16)(r >> 16))) << 16 | low;
}

/* A grid is a period and a level, 16 bits each, a factor for each GROUP elements and one for each column. */
enum { GRID_HEADER = 4, GROUP = 128, FACTOR_STEP = 16 /* an eighth of a power of two */ };

INLINE u64 grid_groups(u64 elements) { return (elements + GROUP - 1) / GROUP; }

/* The top 16 bits of the base that a grid stands for. Any others are zero. */
INLINE u16 grid_prediction(u16 level, u8 row, u8 column) { return (u16)(level + (row + column - 256) * FACTOR_STEP); }

#endif
