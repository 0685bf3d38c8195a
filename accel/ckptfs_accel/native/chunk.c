/* A whole chunk: a header, the bytes outside whole elements, then each block's planes. */
#include "codec.h"

enum { HEADER = 2, HAS_GRID = 0x80, RUN = 8 /* neighbouring elements that a sample takes together */ };

/* Scratch space. Elements with a grid are at most 4 bytes wide, so their planes leave room for its base. */
enum { PREDICTED_AT = 4 * BLOCK, PLANE_SCRATCH_AT = MAX_WIDTH * BLOCK, GRID_AT = PLANE_SCRATCH_AT + PLANE_SCRATCH };

static size_t factor_count(const Chunk *c, size_t period) { return grid_groups(chunk_elements(c)) + period; }

static bool grid_fits(const Chunk *c, size_t period) {
    return takes_grid(c->dtype) && !c->lead && chunk_elements(c) <= MAX_GRID && period >= 1 &&
           period <= MAX_PERIOD;
}

static Grid open_grid(const Chunk *c) {
    size_t groups = grid_groups(chunk_elements(c));
    const u8 *rows = c->base + GRID_HEADER;
    return (Grid){c->base_size - GRID_HEADER - groups, load_u16(c->base + 2), rows, rows + groups};
}

const char *chunk_fault(const Chunk *c) {
    if (c->codec < PLANES || c->codec > GRID) return "its codec is unknown";
    if (c->dtype < 0 || c->dtype >= DTYPES) return "its element type is unknown";
    if (c->lead >= dtype_width(c->dtype) || c->lead > c->size) return "its first element is out of place";
    if (c->codec == DELTA && (!c->base || c->base_size != c->size)) return "its base is missing or of another size";
    if (c->codec == PAIR && (c->dtype != F32 || c->size % 4 || c->lead)) return "only whole fp32 elements pair";
    if (c->codec == PAIR && (!c->base || c->base_size != c->size / 2)) return "its twin is missing or of another size";
    if (c->codec == GRID && (c->base_size < GRID_HEADER || !grid_fits(c, load_u16(c->base)) ||
                             c->base_size != GRID_HEADER + factor_count(c, load_u16(c->base))))
        return "its grid does not fit it";
    return NULL;
}

static size_t grid_size(const Chunk *c) { return c->codec == GRID ? c->base_size + 2 : 0; }

size_t chunk_bound(const Chunk *c) { return HEADER + c->size + grid_size(c) + chunk_planes(c) + PLANE_SLACK; }

static size_t base_width(const Chunk *c) { return c->codec == PAIR ? 2 : dtype_width(c->dtype); }

/* The base of n elements from `first`. A grid's is written to `room`. */
static const u8 *base_at(const Kernels *k, const Chunk *c, size_t first, size_t n, u8 *room) {
    if (c->codec != GRID) return c->codec == PLANES ? NULL : c->base + c->lead + first * base_width(c);
    Grid grid = open_grid(c);
    k->predict(c->dtype, &grid, first, n, room);
    return room;
}

static size_t tail_size(const Chunk *c) { return (c->size - c->lead) % dtype_width(c->dtype); }

size_t chunk_estimate(const Kernels *k, const Chunk *c, const u8 *data) {
    u8 elements[SAMPLE * MAX_WIDTH], bases[SAMPLE * MAX_WIDTH], planes[SAMPLE * MAX_WIDTH];
    size_t width = dtype_width(c->dtype), total = chunk_elements(c), n = MIN(total, SAMPLE);
    if (!n) return HEADER + c->size;
    const u8 *sample = data + c->lead, *base = base_at(k, c, 0, total > SAMPLE ? 0 : n, bases);
    if (total > SAMPLE) {
        size_t stride = total / (SAMPLE / RUN);
        for (size_t i = 0; i < SAMPLE; i += RUN) {
            /* The scatter keeps a stride that divides the row length from seeing only a few columns. */
            size_t at = i * total / SAMPLE + ((u32)(i * 0x9e3779b1u) >> 8) % (stride - RUN + 1);
            memcpy(elements + i * width, sample + at * width, RUN * width);
            if (base) memcpy(bases + i * base_width(c), base_at(k, c, at, RUN, planes), RUN * base_width(c));
        }
        sample = elements;
        base = bases;
    }
    k->split(c->dtype, element_map(c->dtype, c->codec), sample, base, n, planes);
    double bits = 0;
    for (size_t p = 0; p < width; p++) bits += sample_entropy(planes + p * n, n);
    size_t fixed = HEADER + c->lead + tail_size(c) + grid_size(c) * 3 / 4 + 2 * chunk_planes(c);
    return fixed + (size_t)(bits * (double)total / 8);
}

static u8 *write_grid(const Kernels *k, const Chunk *c, u8 *scratch, u8 *out) {
    Grid grid = open_grid(c);
    memcpy(out, c->base, GRID_HEADER);
    out = plane_encode(k, grid.rows, (size_t)(grid.columns - grid.rows), scratch + PLANE_SCRATCH_AT, out + GRID_HEADER);
    return plane_encode(k, grid.columns, grid.period, scratch + PLANE_SCRATCH_AT, out);
}

/* Makes the grid the chunk's base. */
static bool read_grid(const Kernels *k, Chunk *c, Input *in, u8 *scratch) {
    u8 *grid = scratch + GRID_AT, *at = grid + GRID_HEADER;
    const u8 *header = take(in, GRID_HEADER);
    if (!header || c->codec != PLANES) return false;
    size_t sizes[2] = {grid_groups(chunk_elements(c)), load_u16(memcpy(grid, header, GRID_HEADER))};
    if (!grid_fits(c, sizes[1])) return false;
    for (size_t i = 0; i < 2; at += sizes[i++]) {
        const u8 *factors = plane_decode(k, in, sizes[i], scratch + PLANE_SCRATCH_AT, scratch);
        if (!factors) return false;
        memcpy(at, factors, sizes[i]);
    }
    c->codec = GRID;
    c->base = grid;
    c->base_size = (size_t)(at - grid);
    return true;
}

size_t chunk_encode(const Kernels *k, const Chunk *c, const u8 *data, u8 *scratch, u8 *out, size_t *nans) {
    size_t width = dtype_width(c->dtype), total = chunk_elements(c), tail = tail_size(c);
    u8 *at = out;
    *at++ = (u8)(c->dtype | (c->codec == GRID ? HAS_GRID : 0));
    *at++ = (u8)c->lead;
    memcpy(at, data, c->lead);
    memcpy(at + c->lead, data + c->size - tail, tail);
    at += c->lead + tail;
    if (c->codec == GRID) at = write_grid(k, c, scratch, at);
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t n = MIN(BLOCK, total - first);
        *nans += k->split(c->dtype, element_map(c->dtype, c->codec), data + c->lead + first * width,
                          base_at(k, c, first, n, scratch + PREDICTED_AT), n, scratch);
        for (size_t p = 0; p < width; p++) at = plane_encode(k, scratch + p * n, n, scratch + PLANE_SCRATCH_AT, at);
    }
    return (size_t)(at - out);
}

const char *chunk_decode(const Kernels *k, Chunk c, Input in, u8 *scratch, u8 *out) {
    const u8 *header = take(&in, HEADER);
    if (!header) return "it is cut short";
    if (c.codec == DELTA && header[0] & IS_GROUPED) {
        c.dtype = header[0] & ~IS_GROUPED;
        return grouped_decode(k, &c, (Input){header + 1, in.end}, scratch, out);
    }
    c.dtype = header[0] & ~HAS_GRID;
    c.lead = header[1];
    const char *fault = c.codec == GRID ? "its codec is unknown" : chunk_fault(&c);
    if (fault) return fault;
    size_t width = dtype_width(c.dtype), total = chunk_elements(&c), tail = tail_size(&c);
    const u8 *edges = take(&in, c.lead + tail);
    if (!edges) return "it is cut short";
    memcpy(out, edges, c.lead);
    memcpy(out + c.size - tail, edges + c.lead, tail);
    if (header[0] & HAS_GRID && !read_grid(k, &c, &in, scratch)) return "its grid is malformed or cut short";
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t n = MIN(BLOCK, total - first);
        const u8 *planes[MAX_WIDTH];
        for (size_t p = 0; p < width; p++)
            if (!(planes[p] = plane_decode(k, &in, n, scratch + PLANE_SCRATCH_AT, scratch + p * n)))
                return "a byte plane is malformed or cut short";
        k->merge(c.dtype, element_map(c.dtype, c.codec), planes, base_at(k, &c, first, n, scratch + PREDICTED_AT), n,
                 out + c.lead + first * width);
    }
    return in.at == in.end ? NULL : "it has bytes left over";
}
