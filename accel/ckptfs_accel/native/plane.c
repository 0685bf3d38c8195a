/* One byte plane of one block, in whichever of four forms suits it.

   Huffman coding spends at least a bit on each byte, far too much on the nearly constant planes of a delta or a
   pair, and it is blind to runs, such as the zero rows of an optimizer's state. The sparse form covers both. */
#include <math.h>

#include "codec.h"

static float n_log_n[SAMPLE + 1];

void plane_init(void) {
    for (int n = 1; n <= SAMPLE; n++) n_log_n[n] = (float)(n * log2(n));
}

static double entropy(const u32 counts[256], size_t n) {
    float sum = 0;
    int seen = 0;
    for (size_t s = 0; s < 256; s++) {
        sum += n_log_n[counts[s]];
        seen += counts[s] > 0;
    }
    return entropy_from(n_log_n[n], sum, seen, n);
}

/* Bits a byte in the source of these 1 to SAMPLE bytes. */
double sample_entropy(const u8 *symbols, size_t n) {
    u32 counts[256];
    count_symbols(symbols, n, counts);
    return MIN(entropy(counts, n), 8.0);
}

/* Chooses a form from words spread over the plane. */
static int choose_form(const u8 *plane, size_t n, u8 *common) {
    u8 spread[SAMPLE];
    const u8 *sample = plane;
    size_t size = MIN(n, SAMPLE), words = size / 8, uniform = 0;
    if (n > SAMPLE) {
        for (size_t i = 0; i < words; i++) memcpy(spread + 8 * i, plane + sampled_word(i, n), 8);
        sample = spread;
    }
    u32 counts[256], most = 0;
    count_symbols(sample, size, counts);
    for (size_t s = 0; s < 256; s++)
        if (counts[s] > most) most = counts[s], *common = (u8)s;
    if (most == size && all_equal(plane, n, *common)) return CONSTANT;
    for (size_t i = 0; i < words; i++) uniform += load_u64(sample + 8 * i) == *common * 0x0101010101010101ull;
    if (suits_sparse(n, uniform, words)) return SPARSE;
    return is_noise(entropy(counts, size)) ? RAW : HUFFMAN;
}

static u8 *encode(const Kernels *k, const u8 *plane, size_t n, int nesting, u8 *scratch, u8 *out) {
    u8 common = 0, *end = NULL;
    int form = n ? choose_form(plane, n, &common) : RAW;
    if (form == SPARSE && nesting == MAX_NESTING) form = HUFFMAN;
    if (form == CONSTANT) {
        out[1] = common;
        end = out + 2;
    } else if (form == SPARSE) {
        size_t mask_size = (n + 7) / 8;
        u8 *mask = scratch, *others = mask + mask_size;
        size_t count = k->compact(plane, n, common, mask, others);
        out[1] = common;
        end = encode(k, mask, mask_size, nesting + 1, others + n, out + 2);
        end = encode(k, others, count, MAX_NESTING, NULL, end);
    } else if (form == HUFFMAN) {
        u32 counts[256];
        count_symbols(plane, n, counts);
        end = huffman_encode(k, plane, n, counts, n, out + 1);
    }
    if (!end || end > out + 1 + n) {
        form = RAW;
        memcpy(out + 1, plane, n);
        end = out + 1 + n;
    }
    out[0] = (u8)form;
    return end;
}

u8 *plane_encode(const Kernels *k, const u8 *plane, size_t n, u8 *scratch, u8 *out) {
    return encode(k, plane, n, 0, scratch, out);
}

static const u8 *decode(const Kernels *k, Input *in, size_t n, int nesting, u8 *scratch, u8 *out) {
    const u8 *form = take(in, 1), *common, *mask, *others;
    if (!form) return NULL;
    switch (*form) {
    case RAW: return take(in, n);
    case CONSTANT: return (common = take(in, 1)) ? memset(out, *common, n) : NULL;
    case HUFFMAN: return huffman_decode(k, in, n, out) ? out : NULL;
    case SPARSE: break;
    default: return NULL;
    }
    size_t mask_size = (n + 7) / 8;
    if (nesting == MAX_NESTING || !(common = take(in, 1))) return NULL;
    if (!(mask = decode(k, in, mask_size, nesting + 1, scratch + mask_size + n, scratch))) return NULL;
    /* A mask that lies in the input could change between being counted and being used. */
    mask = memmove(scratch, mask, mask_size);
    if (n % 8 && mask[n / 8] >> n % 8) return NULL;
    if (!(others = decode(k, in, k->count_bits(mask, mask_size), MAX_NESTING, NULL, scratch + mask_size))) return NULL;
    k->expand(mask, others, *common, n, out);
    return out;
}

const u8 *plane_decode(const Kernels *k, Input *in, size_t n, u8 *scratch, u8 *out) {
    return decode(k, in, n, 0, scratch, out);
}
