/* A delta of 16-bit floats of which few have changed.

   An update that is small beside a weight leaves it as it was. So the base's exponent, which the decoder has
   too, tells how likely an element is to change, and by how many steps. Elements are grouped by it, and each
   group lists its changes: the gap since its last one, and the difference. Of both numbers the length in bits is
   entropy coded, and the remaining bits are close to noise. */
#include <math.h>

#include "codec.h"

enum { GROUPS = 1 << GROUP_BITS, SEGMENT = 1 << 19, ROOM = BATCH + 66, FLIPPED = 16, MAX_GAP_BITS = 19 };

/* What a batch can take at most: its count, two planes and the room that coding them needs, and the bits. */
enum { BATCH_BOUND = 2 + 2 * (ROOM + 1) + PLANE_SLACK + ROOM * 5 + 8 };

typedef struct {
    Marks marks[SEGMENT / 64];
    u32 places[ROOM], ranks[ROOM];
    u8 gap_lengths[ROOM], step_lengths[ROOM], planes[PLANE_SCRATCH];
} Scratch;
_Static_assert(sizeof(Scratch) <= CHUNK_SCRATCH, "the scratch space is too small");

static int exponent_shift(int dtype) { return dtype == F16 ? 10 : 7; }

INLINE u32 bit_length(u32 x) { return 31 - (u32)__builtin_clz(2 * x + 1); }

/* How many bits a number of this length has below its highest. */
INLINE u32 lower_bits(u32 length) { return length - (length > 0); }

bool grouped_suits(int dtype, size_t size) { return (dtype == BF16 || dtype == F16 || dtype == WORD16) && size && size % 2 == 0; }

size_t grouped_bound(size_t size) { return size + BATCH_BOUND; }

size_t grouped_estimate(int dtype, const u8 *data, const u8 *base, size_t size, double *changed) {
    enum { RUN = 8 };
    size_t total = size / 2, n = MIN(total, SAMPLE), seen[GROUPS] = {0}, differ[GROUPS] = {0}, all = 0;
    double bits = 0;
    for (size_t first = 0; first < n; first += RUN) {
        size_t stride = total / (SAMPLE / RUN);
        size_t at = total > SAMPLE ? first * total / SAMPLE + ((u32)(first * 0x9e3779b1u) >> 8) % (stride - RUN + 1) : first;
        u32 lengths = 0;
        for (size_t i = at; i < MIN(at + RUN, total); i++) {
            u32 x = load_u16(data + 2 * i), b = load_u16(base + 2 * i), group = b >> exponent_shift(dtype) & (GROUPS - 1);
            int step = (int)(x & 0x7fff) - (int)(b & 0x7fff);
            seen[group]++;
            differ[group] += x != b;
            lengths += bit_length((u32)(step < 0 ? -step : step));
        }
        bits += lengths;
    }
    for (size_t g = 0; g < GROUPS; g++) {
        double p = differ[g] ? (double)differ[g] / (double)seen[g] : 1;
        bits += (double)differ[g] * (1 - log2(p)) - (p < 1 ? (double)(seen[g] - differ[g]) * log2(1 - p) : 0);
        all += differ[g];
    }
    *changed = (double)all / (double)n;
    return 1 + 2 * GROUPS + (size_t)(bits * (double)total / (double)n / 8);
}

static u8 *write_batch(const Kernels *k, Scratch *s, size_t count, u32 *next, const u8 *data, const u8 *base, u8 *out) {
    store_u16(out, (u16)count);
    if (!count) return out + 2;
    u8 *bits = out + 6;
    u64 word = 0;
    u32 used = 0, expected = *next;
    for (size_t i = 0; i < count; i++) {
        u32 gap = s->ranks[i] - expected, x = load_u16(data + 2 * s->places[i]), b = load_u16(base + 2 * s->places[i]);
        int step = (int)(x & 0x7fff) - (int)(b & 0x7fff);
        u32 size = (u32)(step < 0 ? -step : step), gap_length = bit_length(gap), step_length = bit_length(size);
        expected = s->ranks[i] + 1;
        s->gap_lengths[i] = (u8)gap_length;
        s->step_lengths[i] = (u8)(step_length | ((x ^ b) >> 15) * FLIPPED);
        word |= (u64)(gap & ((1u << lower_bits(gap_length)) - 1)) << used;
        used += lower_bits(gap_length);
        word |= (u64)((2 * size + (step < 0)) & ((1u << step_length) - 1)) << used;
        used += step_length;
        store_u64(bits, word);
        bits += used >> 3;
        word >>= used & 56;
        used &= 7;
    }
    bits += used > 0;
    *next = expected;
    store_u32(out + 2, (u32)(bits - out - 6));
    return plane_encode(k, s->step_lengths, count, s->planes, plane_encode(k, s->gap_lengths, count, s->planes, bits));
}

size_t grouped_encode(const Kernels *k, int dtype, const u8 *data, const u8 *base, size_t size, u8 *scratch, u8 *out) {
    Scratch *s = (Scratch *)scratch;
    u8 *at = out;
    *at++ = (u8)(dtype | IS_GROUPED);
    for (size_t first = 0; first < size / 2; first += SEGMENT) {
        size_t n = MIN(SEGMENT, size / 2 - first), count;
        k->mark_groups(data + 2 * first, base + 2 * first, n, exponent_shift(dtype), s->marks);
        for (u32 group = 0; group < GROUPS; group++) {
            Walk walk = {.group = group};
            u32 next = 0;
            do {
                if (at >= out + size) return 0;
                count = k->list_changes(s->marks, (n + 63) / 64, &walk, s->places, s->ranks);
                at = write_batch(k, s, count, &next, data + 2 * first, base + 2 * first, at);
            } while (count >= BATCH);
        }
    }
    return at < out + size ? (size_t)(at - out) : 0;
}

/* Applies `count` changes to the n elements at `out`. */
static bool read_batch(const Kernels *k, Scratch *s, Input *in, size_t count, Walk *walk, u32 *next, size_t n, u8 *out) {
    const u8 *length = take(in, 4), *bits, *gap_lengths, *step_lengths;
    size_t size = length ? load_u32(length) : 0, at = 0;
    if (!length || count > ROOM || !(bits = take(in, size))) return false;
    if (!(gap_lengths = plane_decode(k, in, count, s->planes, s->gap_lengths))) return false;
    if (!(step_lengths = plane_decode(k, in, count, s->planes, s->step_lengths))) return false;
    u32 expected = *next, *steps = s->places;
    for (size_t i = 0; i < count; i++) {
        u32 gap_length = gap_lengths[i], symbol = step_lengths[i], step_length = symbol % FLIPPED;
        if (gap_length > MAX_GAP_BITS || symbol >= 2 * FLIPPED || expected >= n || at > 8 * size) return false;
        u64 word = 0;
        if (at / 8 + 8 <= size) word = load_u64(bits + at / 8);
        else memcpy(&word, bits + at / 8, size - at / 8);
        word >>= at % 8;
        u32 top = 1u << gap_length >> 1, low = lower_bits(gap_length);
        s->ranks[i] = expected + (top | ((u32)word & ((1u << low) - 1)));
        expected = s->ranks[i] + 1;
        u32 coded = 1u << step_length | ((u32)(word >> low) & ((1u << step_length) - 1));
        steps[i] = ((coded >> 1 ^ (0 - (coded & 1))) + (coded & 1) + symbol / FLIPPED * 0x8000) & 0xffff;
        at += low + step_length;
    }
    *next = expected;
    if ((at + 7) / 8 != size || !k->place_changes(s->marks, (n + 63) / 64, walk, count, s->ranks)) return false;
    if (s->ranks[count - 1] >= n) return false;
    /* The magnitude stays within its 15 bits, so one sum moves it and flips the sign. */
    for (size_t i = 0; i < count; i++) store_u16(out + 2 * s->ranks[i], (u16)(load_u16(out + 2 * s->ranks[i]) + steps[i]));
    return true;
}

const char *grouped_decode(const Kernels *k, const Chunk *c, Input in, u8 *scratch, u8 *out) {
    Scratch *s = (Scratch *)scratch;
    if (!grouped_suits(c->dtype, c->size)) return "only whole 16-bit floats are grouped";
    if (!c->base || c->base_size != c->size) return "its base is missing or of another size";
    memcpy(out, c->base, c->size);
    for (size_t first = 0; first < c->size / 2; first += SEGMENT) {
        size_t n = MIN(SEGMENT, c->size / 2 - first), count;
        k->mark_groups(NULL, out + 2 * first, n, exponent_shift(c->dtype), s->marks);
        for (u32 group = 0; group < GROUPS; group++) {
            Walk walk = {.group = group};
            u32 next = 0;
            do {
                const u8 *head = take(&in, 2);
                if (!head) return "it is cut short";
                if ((count = load_u16(head)) && !read_batch(k, s, &in, count, &walk, &next, n, out + 2 * first))
                    return "its changes are malformed or cut short";
            } while (count >= BATCH);
        }
    }
    return in.at == in.end ? NULL : "it has bytes left over";
}
