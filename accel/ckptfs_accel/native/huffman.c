/* Canonical Huffman codes of at most MAX_CODE bits, in LANES interleaved bit streams. */
#include "codec.h"

typedef struct {
    u32 bits[256], length[256];
} Code;

void count_symbols(const u8 *symbols, size_t n, u32 counts[256]) {
    /* Separate tables keep a run of one symbol from waiting on its own counter. */
    u32 partial[8][256 + 8] = {{0}};
    size_t i = 0;
    for (; i + 8 <= n; i += 8)
        for (size_t j = 0; j < 8; j++) partial[j][symbols[i + j]]++;
    for (; i < n; i++) partial[0][symbols[i]]++;
    for (size_t s = 0; s < 256; s++) {
        counts[s] = 0;
        for (size_t j = 0; j < 8; j++) counts[s] += partial[j][s];
    }
}

/* Lists the symbols that occur, rarest first, by a radix sort: with two or more, a count fits 16 bits. */
static size_t sort_symbols(const u32 counts[256], u8 order[256]) {
    size_t n = 0;
    for (size_t s = 0; s < 256; s++)
        if (counts[s]) order[n++] = (u8)s;
    for (int shift = 0; shift < 16; shift += 8) {
        u16 start[257] = {0};
        u8 sorted[256];
        for (size_t i = 0; i < n; i++) start[(u8)(counts[order[i]] >> shift) + 1]++;
        for (size_t digit = 1; digit < 256; digit++) start[digit] += start[digit - 1];
        for (size_t i = 0; i < n; i++) sorted[start[(u8)(counts[order[i]] >> shift)]++] = order[i];
        memcpy(order, sorted, n);
    }
    return n;
}

static void choose_lengths(const u32 counts[256], u32 length[256]) {
    u8 order[256];
    HuffmanTree tree;
    size_t at_length[MAX_CODE + 1] = {0}, n = sort_symbols(counts, order), next = 0;
    for (size_t i = 0; i < n; i++) tree.weight[i] = counts[order[i]];
    count_depths(&tree, n, at_length);
    fit_space(tree.weight, at_length);
    memset(length, 0, 256 * sizeof *length);
    for (u32 l = MAX_CODE; l >= 1; l--)
        for (size_t i = 0; i < at_length[l]; i++) length[order[next++]] = l;
}

static u32 reverse16(u32 x) {
    x = (x & 0x5555) << 1 | (x >> 1 & 0x5555);
    x = (x & 0x3333) << 2 | (x >> 2 & 0x3333);
    x = (x & 0x0f0f) << 4 | (x >> 4 & 0x0f0f);
    return __builtin_bswap16((u16)x);
}

/* Fills in the bits from the lengths. False unless they fill the code space exactly. */
static bool assign_bits(Code *code) {
    u32 at_length[16] = {0}, next[MAX_CODE + 1], first = 0;
    for (size_t s = 0; s < 256; s++) {
        if (code->length[s] > MAX_CODE) return false;
        if (code->length[s]) at_length[code->length[s]]++;
    }
    for (int l = 1; l <= MAX_CODE; l++) {
        next[l] = 2 * first;
        first = next[l] + at_length[l];
    }
    for (size_t s = 0; s < 256; s++) {
        u32 l = code->length[s];
        code->bits[s] = l ? reverse16(next[l]++) >> (16 - l) : 0;
    }
    return first == SPACE;
}

u8 *huffman_encode(const Kernels *k, const u8 *symbols, size_t n, const u32 counts[256], size_t limit, u8 *out) {
    Code code;
    choose_lengths(counts, code.length);
    assign_bits(&code);
    size_t first = 0, last = 255, bits = 0;
    while (!counts[first]) first++;
    while (!counts[last]) last--;
    for (size_t s = first; s <= last; s++) bits += (size_t)counts[s] * code.length[s];
    if (huffman_bound(first, last, bits) > limit) return NULL;

    *out++ = (u8)first;
    *out++ = (u8)last;
    for (size_t s = first; s <= last; s += 2) *out++ = (u8)(code.length[s] | (s < last ? code.length[s + 1] << 4 : 0));
    u64 entries[256] = {0};
    for (size_t s = first; s <= last; s++)
        if (code.length[s]) entries[s] = (u64)code.bits[s] << (64 - code.length[s]) | code.length[s];
    u8 *sizes = out;
    out += 2 * LANES;
    for (size_t lane = 0; lane < LANES; lane++) {
        u8 *end = k->write_lane(entries, symbols, lane, n, out);
        store_u16(sizes + 2 * lane, (u16)(end - out));
        out = end;
    }
    return out;
}

static bool read_table(Input *in, u16 table[SPACE]) {
    const u8 *range = take(in, 2);
    if (!range || range[0] > range[1]) return false;
    size_t count = (size_t)(range[1] - range[0]) + 1;
    const u8 *nibbles = take(in, (count + 1) / 2);
    if (!nibbles) return false;
    Code code = {{0}, {0}};
    for (size_t i = 0; i < count; i++) code.length[range[0] + i] = nibbles[i / 2] >> i % 2 * 4 & 15;
    if (!assign_bits(&code)) return false;
    for (u32 s = range[0]; s <= range[1]; s++) {
        u32 l = code.length[s];
        for (u32 i = code.bits[s]; l && i < SPACE; i += 1u << l) table[i] = (u16)(s << 8 | l);
    }
    return true;
}

bool huffman_decode(const Kernels *k, Input *in, size_t n, u8 *out) {
    u16 table[SPACE];
    const u8 *sizes, *lanes;
    if (!read_table(in, table) || !(sizes = take(in, 2 * LANES))) return false;
    size_t bit[LANES], end[LANES], size = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        bit[lane] = 8 * size;
        end[lane] = size += load_u16(sizes + 2 * lane);
    }
    if (!(lanes = take(in, size))) return false;
    k->read_lanes(table, lanes, (size_t)(in->end - lanes), bit, n, out);
    for (size_t lane = 0; lane < LANES; lane++)
        if ((bit[lane] + 7) / 8 != end[lane]) return false;
    return true;
}
