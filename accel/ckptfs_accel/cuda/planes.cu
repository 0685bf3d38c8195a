/* One byte plane, coded by one thread block into the bytes that native/plane.c and native/huffman.c write.

   A coder returns its size, and writes only if that fits before `limit`. What does not fit there is longer than
   the plane itself, which is then stored raw. */

static_assert(THREADS == 256 && SAMPLE == 8 * THREADS, "a thread stands for a symbol, and for a word of the sample");

enum { TOO_LONG = 2 * BLOCK };

struct Choice { int form; u8 common; };

SHARED_WORK Choice choose_form(const u8 *plane, u32 n) {
    __shared__ u32 counts[256], best;
    __shared__ float terms[256];
    const u32 t = threadIdx.x, size = smaller(n, SAMPLE), taken = smaller(size - smaller(size, 8 * t), 8);
    const u8 *word = plane + (n > SAMPLE ? sampled_word(t, n) : 8 * t);
    counts[t] = 0;
    if (t == 0) best = 0;
    __syncthreads();
    const u8 first = taken ? word[0] : 0;
    bool level = taken == 8;
    for_bytes<1>(word, 0, taken, [&](u32, u8 byte) {
        atomicAdd(&counts[byte], 1u);
        level &= byte == first;
    });
    __syncthreads();
    atomicMax(&best, counts[t] << 8 | (255 - t)); /* the lowest symbol wins a tie */
    terms[t] = N_LOG_N[counts[t]];
    const int seen = __syncthreads_count(counts[t] > 0);
    const u8 common = (u8)(255 - best);
    const u32 uniform = __syncthreads_count(level && first == common);
    if (seen == 1) {
        bool differs = false;
        for_bytes<THREADS>(plane, t, n, [&](u32, u8 byte) { differs |= byte != common; });
        if (!__syncthreads_or(differs)) return {CONSTANT, common};
    }
    if (suits_sparse(n, uniform, size / 8)) return {SPARSE, common};
    bool noise = false;
    if (t == 0) { /* in the CPU's order, so that the sum is rounded alike */
        float sum = 0;
        for (u32 s = 0; s < 256; s++) sum += terms[s];
        noise = is_noise(entropy_from(N_LOG_N[size], sum, seen, size));
    }
    return {__syncthreads_or(noise) ? RAW : HUFFMAN, common};
}

struct Code {
    u32 first, last; /* the range of symbols that occur */
    u8 length[256];
    u32 entry[256]; /* the bits as they are written, above four bits of length */
};

/* Needs two different symbols. */
SHARED_WORK void make_code(const u8 *plane, u32 n, Code &code) {
    __shared__ u32 counts[256];
    __shared__ HuffmanTree tree;
    __shared__ size_t at_length[MAX_CODE + 1];
    const u32 t = threadIdx.x;
    counts[t] = 0;
    if (t <= MAX_CODE) at_length[t] = 0;
    if (t == 0) code.first = 255, code.last = 0;
    __syncthreads();
    for_bytes<THREADS>(plane, t, n, [&](u32, u8 byte) { atomicAdd(&counts[byte], 1u); });
    __syncthreads();
    const u32 count = counts[t];
    u32 rank = 0, length = 0, space = 0;
    if (count) {
        for (u32 s = 0; s < 256; s++) {
            const u32 other = counts[s];
            rank += other && other < count + (s < t);
        }
        tree.weight[rank] = count;
        atomicMin(&code.first, t);
        atomicMax(&code.last, t);
    }
    const u32 symbols = __syncthreads_count(count > 0);
    if (t == 0) {
        count_depths(&tree, symbols, at_length);
        fit_space(tree.weight, at_length);
    }
    __syncthreads();
    if (count)
        for (length = MAX_CODE; rank >= at_length[length]; length--) rank -= (u32)at_length[length];
    code.length[t] = (u8)length;
    __syncthreads();
    /* A canonical code is the share of the code space that the codes before it take. */
    for (u32 s = code.first, last = code.last; count && s <= last; s++) {
        const u32 other = code.length[s];
        if (other && other < length + (s < t)) space += SPACE >> other;
    }
    code.entry[t] = __brev(space) >> (32 - MAX_CODE) << 4 | length;
    __syncthreads();
}

/* Writes the bytes of a lane that begin among `bits` bits from `before`, which are those of symbols `first` to
   `end`. Later symbols complete the last, so each byte has one writer. */
INLINE void write_stretch(const Code &code, const u8 *plane, u32 n, u32 first, u32 end, u32 before, u32 bits, u8 *lane) {
    const u32 own = pieces_of(before, 8), stop = pieces_of(before + bits, 8);
    u32 at = before / 8, used = before % 8, word = 0;
    const auto append = [&](u32, u8 symbol) {
        const u32 entry = code.entry[symbol];
        word |= entry >> 4 << used;
        for (used += entry & 15; used >= 8; used -= 8, word >>= 8, at++)
            if (at >= own && at < stop) lane[at] = (u8)word;
    };
    for_bytes<LANES>(plane, first, end, append);
    for (u32 i = end + first % LANES; i < n && at < stop; i += LANES) append(i, plane[i]);
    if (at >= own && at < stop) lane[at] = (u8)word;
}

/* Each thread takes one lane's symbols in one stretch of the plane. */
SHARED_WORK u32 write_huffman(const u8 *plane, u32 n, u8 *out, const u8 *limit) {
    __shared__ Code code;
    __shared__ u32 stretch_bits[THREADS], lane_bits[LANES];
    make_code(plane, n, code);
    const u32 t = threadIdx.x, lane = t % LANES, stretch = pieces_of(n, THREADS) * LANES;
    const u32 first = t / LANES * stretch + lane, end = smaller(first - lane + stretch, n);
    const u32 lowest = code.first, highest = code.last, nibbles = (highest - lowest + 2) / 2;
    u32 bits = 0, before = 0, all_bits = 0, size = 2 + nibbles + 2 * LANES, start = 0;
    for_bytes<LANES>(plane, first, end, [&](u32, u8 symbol) { bits += code.length[symbol]; });
    stretch_bits[t] = bits;
    __syncthreads();
    for (u32 i = lane; i < t; i += LANES) before += stretch_bits[i];
    if (t >= THREADS - LANES) lane_bits[lane] = before + bits;
    __syncthreads();
    for (u32 i = 0; i < LANES; i++) {
        if (i == lane) start = size;
        size += pieces_of(lane_bits[i], 8);
        all_bits += lane_bits[i];
    }
    if (huffman_bound(lowest, highest, all_bits) > n) size = TOO_LONG;
    if (size <= limit - out) {
        const u32 s = lowest + 2 * t;
        if (t < 2) out[t] = (u8)(t ? highest : lowest);
        if (t < nibbles) out[2 + t] = (u8)(code.length[s] | (s < highest ? code.length[s + 1] << 4 : 0));
        if (t < 2 * LANES) out[2 + nibbles + t] = (u8)(pieces_of(lane_bits[t / 2], 8) >> t % 2 * 8);
        write_stretch(code, plane, n, first, end, before, bits, out + start);
    }
    return size;
}

/* Marks the bytes that differ from `common` and moves them together. Returns how many there are. */
SHARED_WORK u32 compact(const u8 *plane, u32 n, u8 common, u8 *mask, u8 *others) {
    const u32 mask_size = pieces_of(n, 8), share = pieces_of(mask_size, THREADS);
    const u32 first = threadIdx.x * share, end = smaller(first + share, mask_size);
    u32 count = 0;
    for (u32 m = first; m < end; m++) {
        u32 bits = 0;
        for_bytes<1>(plane, 8 * m, smaller(8 * m + 8, n), [&](u32 i, u8 byte) { bits |= (u32)(byte != common) << i % 8; });
        mask[m] = (u8)bits;
        count += __popc(bits);
    }
    Sums sums = add_up(count);
    for (u32 m = first; m < end; m++)
        for (u32 bits = mask[m]; bits; bits &= bits - 1) others[sums.before++] = plane[8 * m + __ffs(bits) - 1];
    __syncthreads();
    return sums.total;
}

/* Shared memory for the three masks of a sparse plane, and for the other bytes of all but the outermost. */
enum { NEST_BYTES = BLOCK / 8 + (BLOCK / 64 + BLOCK / 8) + (BLOCK / 512 + BLOCK / 64) };
static_assert(MAX_NESTING == 3, "NEST_BYTES counts three levels");

/* `spare` has room for n bytes. The nesting is a template's, since recursion would need a stack for every thread
   that the GPU can hold. */
template <int NESTING> SHARED_WORK u32 write_plane(const u8 *plane, u32 n, u8 *nest, u8 *spare, u8 *out, const u8 *limit) {
    Choice choice = n ? choose_form(plane, n) : Choice{RAW, 0};
    if (choice.form == SPARSE && NESTING == MAX_NESTING) choice.form = HUFFMAN;
    u32 size = choice.form == CONSTANT ? 2 : TOO_LONG;
    if (choice.form == HUFFMAN) size = 1 + write_huffman(plane, n, out + 1, limit);
    if constexpr (NESTING < MAX_NESTING) {
        if (choice.form == SPARSE) {
            const u32 mask_size = pieces_of(n, 8), count = compact(plane, n, choice.common, nest, spare);
            u8 *inner = nest + mask_size + (NESTING ? n : 0);
            size = 2 + write_plane<NESTING + 1>(nest, mask_size, inner, inner + pieces_of(mask_size, 8), out + 2, limit);
            size += write_plane<MAX_NESTING>(spare, count, nullptr, nullptr, out + size, limit);
        }
    }
    __syncthreads();
    if (size > 1 + n) choice.form = RAW, size = 1 + n;
    if (size <= limit - out) {
        if (choice.form == RAW) copy_bytes(out + 1, plane, n);
        if (threadIdx.x == 0) {
            out[0] = (u8)choice.form;
            if (choice.form == CONSTANT || choice.form == SPARSE) out[1] = choice.common;
        }
    }
    return size;
}
