/* The entropy codes inside zstd blocks: FSE tables, and Huffman-coded literals in both directions. */
#include "frames.h"

enum { MAX_SYMBOLS = 53, WEIGHTS_LOG = 6, JUMP_TABLE = 6, BURST = 5 /* codes in 57 bits */ };

void fse_build(Fse *fse, const short *counts, size_t symbols, u32 log) {
    u32 size = 1u << log, free = size, at = 0, next[MAX_SYMBOLS];
    fse->log = log;
    for (size_t s = 0; s < symbols; s++) {
        next[s] = counts[s] < 0 ? 1 : (u32)counts[s];
        if (counts[s] < 0) fse->cells[--free].symbol = (u8)s;
    }
    for (size_t s = 0; s < symbols; s++)
        for (int i = 0; i < counts[s]; i++) {
            fse->cells[at].symbol = (u8)s;
            do at = (at + size / 2 + size / 8 + 3) % size;
            while (at >= free);
        }
    for (u32 i = 0; i < size; i++) {
        u32 state = next[fse->cells[i].symbol]++, bits = log - highest_bit(state);
        fse->cells[i].bits = (u8)bits;
        fse->cells[i].next = (u16)((state << bits) - size);
    }
}

/* Up to 16 bits from bit `at`, lowest first, with zeros past the end. */
static u32 bits_at(const Input *in, size_t at, u32 n) {
    u32 word = 0;
    for (size_t i = 0; i < 3 && at / 8 + i < (size_t)(in->end - in->at); i++) word |= (u32)in->at[at / 8 + i] << 8 * i;
    return word >> at % 8 & ((1u << n) - 1);
}

bool fse_read(Fse *fse, Input *in, size_t symbols, u32 max_log) {
    short counts[MAX_SYMBOLS] = {0};
    u32 log = 5 + bits_at(in, 0, 4);
    size_t at = 4, symbol = 0;
    if (log > max_log) return false;
    for (u32 left = 1u << log; left;) {
        if (symbol >= symbols) return false;
        /* A value is from 0 to left + 1, and the smallest ones take a bit less. */
        u32 width = highest_bit(left + 1) + 1, half = 1u << (width - 1), shorter = 2 * half - 2 - left;
        u32 value = bits_at(in, at, width);
        if (value % half < shorter) value %= half, width--;
        else if (value >= half) value -= shorter;
        at += width;
        counts[symbol++] = (short)((int)value - 1);
        left -= value ? value - 1 : 1;
        for (u32 more = value == 1 ? 3 : 0; more == 3 && symbol < symbols; at += 2) symbol += more = bits_at(in, at, 2);
    }
    if (!take(in, (at + 7) / 8)) return false;
    fse_build(fse, counts, symbols, log);
    return true;
}

/* Two states take turns until the stream runs out. Returns the number of weights, or 0. */
static size_t read_coded_weights(Input in, u8 weights[256]) {
    Fse fse;
    Backward bits;
    if (!fse_read(&fse, &in, LITERAL_BITS + 1, WEIGHTS_LOG) || !backward_open(&bits, in.at, (size_t)(in.end - in.at))) return 0;
    u32 states[2];
    for (size_t i = 0; i < 2; i++) states[i] = backward_read(&bits, fse.log);
    for (size_t n = 0; n < 254; n++) {
        u32 *state = &states[n % 2];
        weights[n] = fse.cells[*state].symbol;
        *state = fse.cells[*state].next + backward_read(&bits, fse.cells[*state].bits);
        if (bits.left >= 0) continue;
        weights[n + 1] = fse.cells[states[(n + 1) % 2]].symbol;
        return n + 2;
    }
    return 0;
}

bool prefixes_read(Prefixes *code, Input *in) {
    u8 weights[256] = {0};
    const u8 *head = take(in, 1), *body;
    if (!head) return false;
    size_t form = *head, n = form - 127, size = form < 128 ? form : (n + 1) / 2;
    if (!(body = take(in, size))) return false;
    if (form < 128) n = read_coded_weights((Input){body, body + size}, weights);
    else for (size_t i = 0; i < n; i++) weights[i] = body[i / 2] >> (i % 2 ? 0 : 4) & 15;

    /* The last weight is the one that brings the total to a power of two. */
    u32 total = 0, start[LITERAL_BITS + 2] = {0};
    for (size_t s = 0; s < n; s++) total += 1u << weights[s] >> 1;
    if (!total || total >= 1u << LITERAL_BITS) return false;
    u32 longest = highest_bit(total) + 1, rest = (1u << longest) - total;
    if (rest & (rest - 1)) return false;
    weights[n] = (u8)(highest_bit(rest) + 1);
    for (size_t s = 0; s <= n; s++) start[weights[s] + 1] += 1u << weights[s] >> 1;
    for (size_t w = 1; w <= LITERAL_BITS; w++) start[w] += start[w - 1];
    for (size_t s = 0; s < 256; s++) {
        u32 w = weights[s];
        code->length[s] = (u8)(w ? longest + 1 - w : 0);
        code->bits[s] = (u16)(w ? start[w] >> (w - 1) : 0);
        start[w] += 1u << w >> 1;
    }
    return true;
}

static bool decode_rest(const u16 *table, Backward *in, u8 *out, const u8 *end) {
    for (; out < end; out++) {
        u32 entry = table[backward_peek(in, LITERAL_BITS)];
        *out = (u8)(entry >> 8);
        in->left -= entry & 63;
    }
    return !in->left;
}

bool literals_decode(const Prefixes *code, bool four, Input in, size_t n, u8 *out) {
    u16 table[1 << LITERAL_BITS]; /* symbol << 8 | length, by the next bits */
    for (u32 s = 0; s < 256; s++) {
        u32 spare = LITERAL_BITS - code->length[s];
        for (u32 i = 0; code->length[s] && i < 1u << spare; i++) table[((u32)code->bits[s] << spare) + i] = (u16)(s << 8 | code->length[s]);
    }
    Backward streams[4];
    if (!four) return backward_open(streams, in.at, (size_t)(in.end - in.at)) && decode_rest(table, streams, out, out + n);
    const u8 *sizes = take(&in, JUMP_TABLE);
    size_t share = (n + 3) / 4, done = 0;
    if (!sizes || 3 * share > n) return false;
    for (size_t i = 0; i < 4; i++) {
        size_t size = i < 3 ? load_u16(sizes + 2 * i) : (size_t)(in.end - in.at);
        const u8 *start = take(&in, size);
        if (!start || !backward_open(&streams[i], start, size)) return false;
    }
    for (;;) {
        long least = MIN(MIN(streams[0].left, streams[1].left), MIN(streams[2].left, streams[3].left));
        size_t bursts = MIN((size_t)least / 57, (n - 3 * share - done) / BURST);
        if (!bursts) break;
        for (; bursts; bursts--, done += BURST) {
            u64 word[4]; /* the lowest bit is a marker: how far it has moved is how much was read */
            _Pragma("GCC unroll 4") for (size_t i = 0; i < 4; i++) word[i] = backward_word(&streams[i]) | 1;
            _Pragma("GCC unroll 20") for (size_t j = 0; j < 4 * BURST; j++) {
                u32 entry = table[word[j % 4] >> (64 - LITERAL_BITS)];
                word[j % 4] <<= entry & 63;
                *(volatile u8 *)(out + j % 4 * share + done + j / 4) = (u8)(entry >> 8); /* or compilers gather these */
            }
            _Pragma("GCC unroll 4") for (size_t i = 0; i < 4; i++) streams[i].left -= __builtin_ctzll(word[i]);
        }
    }
    for (size_t i = 0; i < 4; i++)
        if (!decode_rest(table, &streams[i], out + i * share + done, out + (i < 3 ? (i + 1) * share : n))) return false;
    return true;
}

typedef struct {
    u8 *out;
    u64 word, used;
} Forward;

/* Appends n literals, the last one first. */
INLINE void encode_burst(Forward *w, const Prefixes *code, const u8 *literals, size_t n) {
    u64 codes = 0, length = 0;
    for (size_t i = 0; i < n; i++) {
        codes = codes << code->length[literals[i]] | code->bits[literals[i]];
        length += code->length[literals[i]];
    }
    w->word |= codes << w->used;
    w->used += length;
    store_u64(w->out, w->word);
    w->out += w->used >> 3;
    w->word >>= w->used & 56;
    w->used &= 7;
}

/* Returns the stream's end, or NULL if that would be past `end`. */
static u8 *encode_stream(const Prefixes *code, const u8 *literals, size_t n, u8 *out, const u8 *end) {
    Forward w = {out, 0, 0};
    for (; n >= BURST && w.out < end; n -= BURST) encode_burst(&w, code, literals + n - BURST, BURST);
    for (; n && w.out < end; n--) encode_burst(&w, code, literals + n - 1, 1);
    if (w.out >= end) return NULL;
    *w.out = (u8)(w.word | 1u << w.used);
    return w.out + 1;
}

bool literals_encode(const Prefixes *code, bool four, const u8 *literals, size_t n, u8 *out, size_t size) {
    if (!four) return encode_stream(code, literals, n, out, out + size) == out + size;
    size_t share = (n + 3) / 4;
    if (size < JUMP_TABLE || 3 * share > n) return false;
    u8 *at = out + JUMP_TABLE, *end;
    for (size_t i = 0; i < 4; i++, at = end) {
        if (!(end = encode_stream(code, literals + i * share, i < 3 ? share : n - 3 * share, at, out + size))) return false;
        if (i < 3) store_u16(out + 2 * i, (u16)(end - at));
    }
    return at == out + size;
}
