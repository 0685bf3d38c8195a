/* A whole chunk: a header, the bytes outside whole elements, then each block's planes. */
#include "codec.h"

enum { HEADER = 2, RUN = 8 /* neighbouring elements that a sample takes together */ };

const char *chunk_fault(const Chunk *c) {
    if (c->codec < PLANES || c->codec > PAIR) return "its codec is unknown";
    if (c->dtype < 0 || c->dtype >= DTYPES) return "its element type is unknown";
    if (c->lead >= dtype_width(c->dtype) || c->lead > c->size) return "its first element is out of place";
    if (c->codec == DELTA && (!c->base || c->base_size != c->size)) return "its base is missing or of another size";
    if (c->codec == PAIR && (c->dtype != F32 || c->size % 4 || c->lead)) return "only whole fp32 elements pair";
    if (c->codec == PAIR && (!c->base || c->base_size != c->size / 2)) return "its twin is missing or of another size";
    return NULL;
}

size_t chunk_bound(const Chunk *c) { return HEADER + c->size + chunk_planes(c) + PLANE_SLACK; }

static size_t base_width(const Chunk *c) { return c->codec == PAIR ? 2 : dtype_width(c->dtype); }

static const u8 *base_at(const Chunk *c, size_t element) {
    return c->codec == PLANES ? NULL : c->base + c->lead + element * base_width(c);
}

static size_t tail_size(const Chunk *c) { return (c->size - c->lead) % dtype_width(c->dtype); }

size_t chunk_estimate(const Kernels *k, const Chunk *c, const u8 *data) {
    u8 elements[SAMPLE * MAX_WIDTH], bases[SAMPLE * MAX_WIDTH], planes[SAMPLE * MAX_WIDTH];
    size_t width = dtype_width(c->dtype), total = chunk_elements(c), n = MIN(total, SAMPLE);
    if (!n) return HEADER + c->size;
    const u8 *sample = data + c->lead, *base = base_at(c, 0);
    if (total > SAMPLE) {
        size_t stride = total / (SAMPLE / RUN);
        for (size_t i = 0; i < SAMPLE; i += RUN) {
            /* The scatter keeps a stride that divides the row length from seeing only a few columns. */
            size_t at = i * total / SAMPLE + ((u32)(i * 0x9e3779b1u) >> 8) % (stride - RUN + 1);
            memcpy(elements + i * width, sample + at * width, RUN * width);
            if (base) memcpy(bases + i * base_width(c), base_at(c, at), RUN * base_width(c));
        }
        sample = elements;
        base = bases;
    }
    k->split(c->dtype, element_map(c->dtype, c->codec), sample, base, n, planes);
    double bits = 0;
    for (size_t p = 0; p < width; p++) bits += sample_entropy(planes + p * n, n);
    return HEADER + c->lead + tail_size(c) + 2 * chunk_planes(c) + (size_t)(bits * (double)total / 8);
}

/* Counts from outside must never steer a write out of bounds, so they have to be those of some n bytes. */
static bool plausible(const u32 counts[256], size_t n) {
    u64 sum = 0;
    for (size_t s = 0; s < 256; s++) {
        if (counts[s] >= n) return false;
        sum += counts[s];
    }
    return sum == n;
}

size_t chunk_encode(const Kernels *k, const Chunk *c, const u8 *data, const Prepared *prepared, u8 *scratch,
                    u8 *out, size_t *nans) {
    size_t width = dtype_width(c->dtype), total = chunk_elements(c), tail = tail_size(c);
    u8 *at = out;
    *at++ = (u8)c->dtype;
    *at++ = (u8)c->lead;
    memcpy(at, data, c->lead);
    memcpy(at + c->lead, data + c->size - tail, tail);
    at += c->lead + tail;
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t n = MIN(BLOCK, total - first);
        const u8 *planes = prepared ? prepared->planes + first * width : scratch;
        if (!prepared)
            *nans += k->split(c->dtype, element_map(c->dtype, c->codec), data + c->lead + first * width,
                              base_at(c, first), n, scratch);
        for (size_t p = 0; p < width; p++) {
            u32 counts[256];
            if (prepared) memcpy(counts, prepared->counts + (first / BLOCK * width + p) * sizeof counts, sizeof counts);
            at = plane_encode(k, planes + p * n, n, prepared && plausible(counts, n) ? counts : NULL,
                              scratch + MAX_WIDTH * BLOCK, at);
        }
    }
    return (size_t)(at - out);
}

const char *chunk_decode(const Kernels *k, Chunk c, Input in, u8 *scratch, u8 *out) {
    const u8 *header = take(&in, HEADER);
    if (!header) return "it is cut short";
    c.dtype = header[0];
    c.lead = header[1];
    const char *fault = chunk_fault(&c);
    if (fault) return fault;
    size_t width = dtype_width(c.dtype), total = chunk_elements(&c), tail = tail_size(&c);
    const u8 *edges = take(&in, c.lead + tail);
    if (!edges) return "it is cut short";
    memcpy(out, edges, c.lead);
    memcpy(out + c.size - tail, edges + c.lead, tail);
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t n = MIN(BLOCK, total - first);
        const u8 *planes[MAX_WIDTH];
        for (size_t p = 0; p < width; p++)
            if (!(planes[p] = plane_decode(k, &in, n, scratch + MAX_WIDTH * BLOCK, scratch + p * n)))
                return "a byte plane is malformed or cut short";
        k->merge(c.dtype, element_map(c.dtype, c.codec), planes, base_at(&c, first), n, out + c.lead + first * width);
    }
    return in.at == in.end ? NULL : "it has bytes left over";
}
