/* The choices that decide a plane's bytes: its form, and the lengths of its Huffman codes.
   The CPU and the GPU both compile this after element.h, so that they choose alike. */
#ifndef CKPTFS_FORMS_H
#define CKPTFS_FORMS_H

#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { RAW, CONSTANT, HUFFMAN, SPARSE };

enum {
    LANES = 8,             /* bit streams in a Huffman-coded plane */
    MAX_CODE = 11,         /* bits: five codes and seven spare bits fit a 64-bit word */
    SPACE = 1 << MAX_CODE, /* a code of length l takes SPACE >> l of it */
    SAMPLE = 2048,         /* symbols that an estimate looks at */
    MAX_NESTING = 3,       /* a sparse plane's mask may be sparse in turn, this deep */
    MIN_SPARSE = 64,       /* bytes */
    SPARSE_SHARE = 24      /* sparse when one 8-byte word in this many is all the commonest byte */
};

/* Where a word of the sample lies, in a plane that is longer than the sample. */
INLINE size_t sampled_word(size_t word, size_t n) { return word * (n - 8) / (SAMPLE / 8 - 1); }

INLINE bool suits_sparse(size_t n, size_t uniform, size_t words) { return n >= MIN_SPARSE && uniform * SPARSE_SHARE >= words; }

/* Bits a byte, from n log n of a sample's size and the sum of the same over its symbols' counts.
   The last term is Miller and Madow's: a sample looks more orderly than its source. */
INLINE double entropy_from(float whole, float sum, int seen, size_t n) { return (whole - sum + 0.7213 * (seen - 1)) / (double)n; }

/* From this many bits a byte, coding is not worth its time. */
INLINE bool is_noise(double entropy) { return entropy >= 7.88; }

/* The most bytes that Huffman coding takes, when the codes of symbols from `first` to `last` come to `bits`. */
INLINE size_t huffman_bound(size_t first, size_t last, size_t bits) { return 2 + (last - first + 2) / 2 + 3 * LANES + bits / 8; }

typedef struct {
    u32 weight[511]; /* the leaves come first */
    u16 parent[511], depth[511];
} HuffmanTree;

/* How many leaves of the Huffman tree over ascending weights lie at each depth, cut off at MAX_CODE. */
INLINE void count_depths(HuffmanTree *tree, size_t n, size_t at_length[MAX_CODE + 1]) {
    u32 *weight = tree->weight;
    u16 *parent = tree->parent, *depth = tree->depth;
    size_t leaf = 0, inner = n, root = 2 * n - 2;
    for (size_t node = n; node <= root; node++) {
        weight[node] = 0;
        for (int side = 0; side < 2; side++) {
            size_t child = leaf < n && (inner == node || weight[leaf] <= weight[inner]) ? leaf++ : inner++;
            weight[node] += weight[child];
            parent[child] = (u16)node;
        }
    }
    depth[root] = 0;
    for (size_t node = root; node--;) depth[node] = depth[parent[node]] + 1;
    for (size_t i = 0; i < n; i++) at_length[MIN(depth[i], MAX_CODE)]++;
}

/* Cutting off deep leaves overfills the code space. Lengthen the codes that cost least for the space that they
   free until all fit, then hand back any surplus to those that gain most. */
INLINE void fit_space(const u32 *weight, size_t at_length[MAX_CODE + 1]) {
    long excess = -SPACE;
    for (int l = 1; l <= MAX_CODE; l++) excess += (long)at_length[l] * (SPACE >> l);
    while (excess) {
        bool lengthen = excess > 0;
        int best = 0;
        u32 best_price = 0;
        size_t rarest = 0;
        for (int l = MAX_CODE; l >= 1; rarest += at_length[l--]) {
            if (!at_length[l] || (lengthen ? l == MAX_CODE : SPACE >> l > -excess)) continue;
            u32 price = weight[lengthen ? rarest : rarest + at_length[l] - 1] << l;
            if (!best || (lengthen ? price < best_price : price > best_price)) best = l, best_price = price;
        }
        int next = lengthen ? best + 1 : best - 1;
        at_length[best]--;
        at_length[next]++;
        excess += (SPACE >> next) - (SPACE >> best);
    }
}

#endif
