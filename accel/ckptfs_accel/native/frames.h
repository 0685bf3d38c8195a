/* Takes runs of zstd blocks (RFC 8878) apart, and puts them together again with no compressor.

   A run's skeleton is its bytes without the literals. Given the content, only one string of bytes fits a skeleton.
   All input is untrusted. */
#ifndef CKPTFS_FRAMES_H
#define CKPTFS_FRAMES_H

#include "codec.h"

enum { MAX_BLOCK = 128 << 10, MAX_DESCRIPTION = 255, STATE_BOUND = 13 + 4 * (1 + MAX_DESCRIPTION), RUN_SLACK = 16 };

/* frame_codes.c: zstd's two entropy codes. */
enum { MAX_FSE_LOG = 9, LITERAL_BITS = 11 };

typedef struct {
    u32 log;
    struct {
        u8 symbol, bits;
        u16 next;
    } cells[1 << MAX_FSE_LOG];
} Fse;

typedef struct {
    u8 length[256];
    u16 bits[256];
} Prefixes;

/* A stream that is read from its end. Bits before its start are zeros, and make `left` negative. */
typedef struct {
    const u8 *start;
    long left;
} Backward;

INLINE u32 highest_bit(u32 x) { return 31 - (u32)__builtin_clz(x); }

INLINE bool backward_open(Backward *in, const u8 *start, size_t size) {
    if (!size || !start[size - 1]) return false;
    *in = (Backward){start, (long)(8 * (size - 1) + highest_bit(start[size - 1]))};
    return true;
}

/* The next 57 bits or more, from the top. At least 57 must be left. */
INLINE u64 backward_word(const Backward *in) { return load_u64(in->start + (in->left + 7) / 8 - 8) << (-in->left & 7); }

INLINE u32 backward_peek(const Backward *in, u32 n) {
    u64 word = 0;
    if (in->left >= 57) {
        word = backward_word(in);
    } else if (in->left > 0) {
        memcpy(&word, in->start, (size_t)(in->left + 7) / 8);
        word <<= 64 - in->left;
    }
    return (u32)(word >> 32 >> (32 - n));
}

INLINE u32 backward_read(Backward *in, u32 n) {
    u32 bits = backward_peek(in, n);
    in->left -= n;
    return bits;
}

/* The counts must sum to 1 << log, with -1 counted as 1. */
void fse_build(Fse *fse, const short *counts, size_t symbols, u32 log);
bool fse_read(Fse *fse, Input *in, size_t symbols, u32 max_log);
bool prefixes_read(Prefixes *code, Input *in);
/* False unless `literals_encode` would give the same bytes back. */
bool literals_decode(const Prefixes *code, bool four, Input in, size_t n, u8 *out);
/* False unless they take exactly `size` bytes. RUN_SLACK more may be written over. */
bool literals_encode(const Prefixes *code, bool four, const u8 *literals, size_t n, u8 *out, size_t size);

/* frames.c. A state is what a block inherits from those before it; an empty one stands before a frame. */
typedef struct {
    size_t used, content, state_size;
    u8 state[STATE_BOUND];
} Scanned;

/* Passes over sound blocks until they hold `wanted` bytes, and leaves any block that would exceed `most`. */
void run_scan(Input state, Input blocks, size_t wanted, size_t most, Scanned *result);

typedef struct {
    u8 *at, *end;
} Output;

/* These need MAX_BLOCK bytes of scratch, and move their outputs on. Content that a match takes from before the
   run is zeros. The skeleton needs as much room as the blocks, and `blocks` RUN_SLACK past its end. */
bool run_expand(Input state, Input blocks, u8 *scratch, Output *content, Output *skeleton);
bool run_rebuild(Input state, Input skeleton, Input content, u8 *scratch, Output *blocks);

#endif
