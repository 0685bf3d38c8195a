/* BLAKE3 of many messages at once. A thread hashes a leaf, a thread block joins a tile of leaves, and a second
   kernel joins each message's tiles. Joining neighbours level by level, with an odd node carried up, builds
   BLAKE3's left-heavy tree; a tile is a whole subtree because THREADS is a power of two. */

enum { LEAF = 1024, CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8 };

enum { TILE = THREADS * LEAF };

struct Node { u32 word[8]; };

/* Offsets are from the arena's start. tables.py packs these, and reads the answers. */
struct Message { u32 data, size, nodes, answer; };

/* The sum is of the 64-bit words that were hashed, so that the host can tell that they were its own. */
struct Digest { Node hash; u64 sum; };

struct __align__(16) Quad { u32 word[4]; };

INLINE Node initial_value() {
    Node iv = {{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
    return iv;
}

INLINE u32 rotate_right(u32 x, int by) { return x >> by | x << (32 - by); }

INLINE void mix(u32 &a, u32 &b, u32 &c, u32 &d, u32 x, u32 y) {
    a += b + x; d = rotate_right(d ^ a, 16);
    c += d;     b = rotate_right(b ^ c, 12);
    a += b + y; d = rotate_right(d ^ a, 8);
    c += d;     b = rotate_right(b ^ c, 7);
}

/* Leaves `m` permuted. */
INLINE Node compress(Node chain, u32 m[16], u32 counter, u32 size, u32 flags) {
    const Node iv = initial_value();
    u32 v[16] = {0, 0, 0, 0, 0, 0, 0, 0, iv.word[0], iv.word[1], iv.word[2], iv.word[3], counter, 0, size, flags};
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = chain.word[i];
#pragma unroll
    for (int round = 0; round < 7; round++) {
        mix(v[0], v[4], v[8], v[12], m[0], m[1]);
        mix(v[1], v[5], v[9], v[13], m[2], m[3]);
        mix(v[2], v[6], v[10], v[14], m[4], m[5]);
        mix(v[3], v[7], v[11], v[15], m[6], m[7]);
        mix(v[0], v[5], v[10], v[15], m[8], m[9]);
        mix(v[1], v[6], v[11], v[12], m[10], m[11]);
        mix(v[2], v[7], v[8], v[13], m[12], m[13]);
        mix(v[3], v[4], v[9], v[14], m[14], m[15]);
        const u32 next[16] = {m[2], m[6], m[3], m[10], m[7], m[0], m[4], m[13],
                              m[1], m[11], m[12], m[5], m[9], m[14], m[15], m[8]};
#pragma unroll
        for (int i = 0; i < 16; i++) m[i] = next[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) chain.word[i] = v[i] ^ v[i + 8];
    return chain;
}

/* Up to 64 bytes from a 16-byte boundary, padded with zeros. */
INLINE void load_block(const u8 *data, u32 size, u32 m[16]) {
    if (size == 64) {
#pragma unroll
        for (int q = 0; q < 4; q++) {
            const Quad quad = ((const Quad *)data)[q];
#pragma unroll
            for (int i = 0; i < 4; i++) m[4 * q + i] = quad.word[i];
        }
        return;
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
        m[i] = 0;
        for (u32 j = 0; j < 4 && 4 * i + j < size; j++) m[i] |= (u32)data[4 * i + j] << 8 * j;
    }
}

INLINE Node hash_leaf(const u8 *data, u32 size, u32 index, bool root, u64 &sum) {
    Node chain = initial_value();
    for (u32 at = 0; at == 0 || at < size; at += 64) {
        u32 m[16], length = smaller(size - at, 64);
        u32 flags = (at == 0 ? CHUNK_START : 0) | (at + length == size ? CHUNK_END | (root ? ROOT : 0) : 0);
        load_block(data + at, length, m);
#pragma unroll
        for (int i = 0; i < 16; i += 2) sum += (u64)m[i + 1] << 32 | m[i];
        chain = compress(chain, m, index, length, flags);
    }
    return chain;
}

/* Joins the nodes of the first `count` threads. Every thread calls this, and the first gets the result. */
SHARED_WORK Node join(Node mine, u32 count, bool root) {
    __shared__ Node level[THREADS];
    const u32 t = threadIdx.x;
    for (; count > 1; count = (count + 1) / 2) {
        if (t < count) level[t] = mine;
        __syncthreads();
        if (2 * t + 1 < count) {
            u32 m[16];
#pragma unroll
            for (int i = 0; i < 8; i++) m[i] = level[2 * t].word[i], m[8 + i] = level[2 * t + 1].word[i];
            mine = compress(initial_value(), m, 0, 64, PARENT | (root && count == 2 ? ROOT : 0));
        } else if (2 * t < count) {
            mine = level[2 * t];
        }
        __syncthreads();
    }
    return mine;
}

/* The grid's y picks a message, and its x a tile. A message is not empty. */
KERNEL hash_tiles(u8 *arena, const Message *messages) {
    const Message message = messages[blockIdx.y];
    const u32 t = threadIdx.x, start = blockIdx.x * TILE;
    if (start >= message.size) return;
    const u32 size = smaller(message.size - start, TILE);
    Node node = initial_value();
    if (t * LEAF < size) {
        u64 sum = 0;
        node = hash_leaf(arena + message.data + start + t * LEAF, smaller(size - t * LEAF, LEAF), start / LEAF + t,
                         message.size <= LEAF, sum);
        atomicAdd(&((Digest *)(arena + message.answer))->sum, sum);
    }
    node = join(node, pieces_of(size, LEAF), message.size <= TILE);
    if (t == 0) ((Node *)(arena + message.nodes))[blockIdx.x] = node;
}

/* A message has at most THREADS tiles. */
KERNEL hash_trees(u8 *arena, const Message *messages) {
    const Message message = messages[blockIdx.y];
    const u32 tiles = pieces_of(message.size, TILE);
    Node node = initial_value();
    if (threadIdx.x < tiles) node = ((const Node *)(arena + message.nodes))[threadIdx.x];
    node = join(node, tiles, true);
    if (threadIdx.x == 0) ((Digest *)(arena + message.answer))->hash = node;
}
