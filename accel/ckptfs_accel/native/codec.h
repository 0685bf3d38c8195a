/* The CPU codec, free of Python. docs/internals/codec-streams.md specifies the bytes. */
#ifndef CKPTFS_CODEC_H
#define CKPTFS_CODEC_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "element.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ckptfs needs a little-endian machine"
#endif

enum {
    MAX_WIDTH = 8,
    LANES = 8,     /* bit streams in a Huffman-coded plane */
    MAX_CODE = 11, /* bits: five codes and seven spare bits fit a 64-bit word */
    SAMPLE = 2048, /* symbols that an estimate looks at */
};

#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define UNALIGNED(T)                                                                                          \
    INLINE T load_##T(const u8 *p) { T v; memcpy(&v, p, sizeof v); return v; }                                \
    INLINE void store_##T(u8 *p, T v) { memcpy(p, &v, sizeof v); }
UNALIGNED(u8)
UNALIGNED(u16)
UNALIGNED(u32)
UNALIGNED(u64)

/* Untrusted input. Decoders get at it only through take(). */
typedef struct {
    const u8 *at, *end;
} Input;

INLINE const u8 *take(Input *in, size_t n) {
    if ((size_t)(in->end - in->at) < n) return NULL;
    in->at += n;
    return in->at - n;
}

enum { MAX_PERIOD = 1 << 14, MAX_GRID = 1 << 22 /* elements */, GRID_BOUND = GRID_HEADER + MAX_GRID / GROUP + MAX_PERIOD };

typedef struct {
    size_t period;
    u16 level;
    const u8 *rows, *columns;
} Grid;

/* kernels.c: the inner loops, compiled once for each instruction set. Counts are at most BLOCK. */
typedef struct {
    const char *name;
    bool (*supported)(void);
    /* Plane p of the n residuals goes to planes + p * n. Returns the number of NaNs. */
    u32 (*split)(int dtype, int map, const u8 *data, const u8 *base, size_t n, u8 *planes);
    void (*merge)(int dtype, int map, const u8 *const *planes, const u8 *base, size_t n, u8 *data);
    u8 *(*write_lane)(const u64 *entries, const u8 *symbols, size_t lane, size_t n, u8 *out);
    void (*read_lanes)(const u16 *table, const u8 *in, size_t size, size_t *bit, size_t n, u8 *out);
    size_t (*compact)(const u8 *plane, size_t n, u8 common, u8 *mask, u8 *others);
    size_t (*count_bits)(const u8 *mask, size_t size);
    void (*expand)(const u8 *mask, const u8 *others, u8 common, size_t n, u8 *plane);
    void (*compare_lags)(int dtype, const u8 *data, size_t step, size_t lags, u32 *mismatch);
    void (*sum_grid)(int dtype, const u8 *data, size_t groups, size_t period, int *means, int *column_sums);
    void (*predict)(int dtype, const Grid *grid, size_t first, size_t n, u8 *base);
} Kernels;

extern const Kernels KERNELS[]; /* slowest first; ends with a null name */

/* huffman.c */
void count_symbols(const u8 *symbols, size_t n, u32 counts[256]);
/* Needs two different symbols. Returns NULL, having written nothing, if the result could exceed `limit`. */
u8 *huffman_encode(const Kernels *k, const u8 *symbols, size_t n, const u32 counts[256], size_t limit, u8 *out);
bool huffman_decode(const Kernels *k, Input *in, size_t n, u8 *out);

/* plane.c. A coded plane is at most n + 1 bytes, but PLANE_SLACK more may be written over on the way. */
enum { PLANE_SLACK = BLOCK / 2, PLANE_SCRATCH = 2 * BLOCK };
void plane_init(void);
double sample_entropy(const u8 *symbols, size_t n);
u8 *plane_encode(const Kernels *k, const u8 *plane, size_t n, const u32 *counts, u8 *scratch, u8 *out);
/* Returns where the n bytes are, in `out` or in the input, or NULL if the input is malformed. */
const u8 *plane_decode(const Kernels *k, Input *in, size_t n, u8 *scratch, u8 *out);

/* grid.c. Fitting needs data that suits, CHUNK_SCRATCH bytes of scratch and GRID_BOUND for the result. */
bool grid_suits(int dtype, const u8 *data, size_t size);
size_t grid_fit(const Kernels *k, int dtype, const u8 *data, size_t size, u8 *scratch, u8 *grid);

/* chunk.c */
enum { CHUNK_SCRATCH = MAX_WIDTH * BLOCK + PLANE_SCRATCH + GRID_BOUND };

typedef struct {
    int dtype, codec;
    size_t size, lead; /* `lead` bytes come before the first whole element */
    const u8 *base;    /* the keyframe's chunk, the twin or the grid */
    size_t base_size;
} Chunk;

/* Planes and byte counts that a GPU already made: block by block, and within a block plane by plane. */
typedef struct {
    const u8 *planes, *counts;
} Prepared;

INLINE size_t chunk_elements(const Chunk *c) { return (c->size - c->lead) / dtype_width(c->dtype); }
INLINE size_t chunk_planes(const Chunk *c) { return (chunk_elements(c) + BLOCK - 1) / BLOCK * dtype_width(c->dtype); }

/* NULL if the fields agree with each other, which every other function needs. */
const char *chunk_fault(const Chunk *c);
size_t chunk_bound(const Chunk *c);
size_t chunk_estimate(const Kernels *k, const Chunk *c, const u8 *data);
size_t chunk_encode(const Kernels *k, const Chunk *c, const u8 *data, const Prepared *prepared, u8 *scratch,
                    u8 *out, size_t *nans);
/* Takes dtype and lead from the payload. Returns NULL, or what is wrong. */
const char *chunk_decode(const Kernels *k, Chunk c, Input in, u8 *scratch, u8 *out);

/* scan.c */
void scan_init(void);
bool all_equal(const u8 *data, size_t size, u8 value);
size_t count_nans(int dtype, const u8 *data, size_t size);
size_t cut_point(const u8 *data, size_t size);

#endif
