/* The CPU codec, free of Python. docs/internals/codec-streams.md specifies the bytes. */
#ifndef CKPTFS_CODEC_H
#define CKPTFS_CODEC_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "element.h"
#include "forms.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ckptfs needs a little-endian machine"
#endif

enum { MAX_WIDTH = 8 };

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

enum { GROUP_BITS = 4, BATCH = 1 << 14 };

/* Of 64 elements in a grouped delta: each bit of their groups' numbers, and which have changed. */
typedef struct {
    u64 group[GROUP_BITS], changed;
} Marks;

/* How far a pass over one group has got: the word of marks, and the group's members before that word. */
typedef struct {
    u32 group, before;
    size_t word;
} Walk;

/* kernels.c: the inner loops, compiled once for each instruction set. A plane has at most BLOCK bytes. */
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
    void (*mark_groups)(const u8 *data, const u8 *base, size_t n, int shift, Marks *marks);
    size_t (*list_changes)(const Marks *marks, size_t words, Walk *walk, u32 *places, u32 *ranks);
    bool (*place_changes)(const Marks *marks, size_t words, Walk *walk, size_t count, u32 *ranks);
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
u8 *plane_encode(const Kernels *k, const u8 *plane, size_t n, u8 *scratch, u8 *out);
/* Returns where the n bytes are, in `out` or in the input, or NULL if the input is malformed. */
const u8 *plane_decode(const Kernels *k, Input *in, size_t n, u8 *scratch, u8 *out);

/* grid.c. Fitting needs data that suits, CHUNK_SCRATCH bytes of scratch and GRID_BOUND for the result. */
INLINE bool takes_grid(int dtype) { return dtype == F32 || dtype == BF16 || dtype == WORD32 || dtype == WORD16; }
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

INLINE size_t chunk_elements(const Chunk *c) { return (c->size - c->lead) / dtype_width(c->dtype); }
INLINE size_t chunk_planes(const Chunk *c) { return (chunk_elements(c) + BLOCK - 1) / BLOCK * dtype_width(c->dtype); }

/* NULL if the fields agree with each other, which every other function needs. */
const char *chunk_fault(const Chunk *c);
size_t chunk_bound(const Chunk *c);
size_t chunk_estimate(const Kernels *k, const Chunk *c, const u8 *data);
size_t chunk_encode(const Kernels *k, const Chunk *c, const u8 *data, u8 *scratch, u8 *out, size_t *nans);
/* Takes dtype and lead from the payload. Returns NULL, or what is wrong. */
const char *chunk_decode(const Kernels *k, Chunk c, Input in, u8 *scratch, u8 *out);

/* grouped.c. The data must suit, and the base be of its size. Scratch is CHUNK_SCRATCH bytes. */
enum { IS_GROUPED = 0x40 /* in a delta's first byte */ };
bool grouped_suits(int dtype, size_t size);
size_t grouped_bound(size_t size);
size_t grouped_estimate(int dtype, const u8 *data, const u8 *base, size_t size, double *changed);
/* Returns 0 if the result would be no shorter than the data. */
size_t grouped_encode(const Kernels *k, int dtype, const u8 *data, const u8 *base, size_t size, u8 *scratch, u8 *out);
const char *grouped_decode(const Kernels *k, const Chunk *c, Input in, u8 *scratch, u8 *out);

/* precision.c. Narrowing to F16 or BF16 rounds to nearest, and ties to even. */
void narrow(int dtype, const u8 *masters, size_t n, u8 *out);
void widen_f16(const u8 *halves, size_t n, u8 *out);

/* scan.c */
void scan_init(void);
bool all_equal(const u8 *data, size_t size, u8 value);
size_t count_nans(int dtype, const u8 *data, size_t size);
size_t cut_point(const u8 *data, size_t size);

#endif
