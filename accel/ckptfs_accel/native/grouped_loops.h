/* The inner loops of grouped.c. They work on bitmaps, 64 elements at a time, so that an unchanged element
   costs almost nothing. kernels.c builds them per instruction set. */
#include "codec.h"

/* Fills in the bitmaps of n elements. Without `data`, none is marked as changed. */
INLINE void mark_groups(const u8 *data, const u8 *base, size_t n, int shift, Marks *marks) {
    for (size_t first = 0; first < n; first += 64, marks++) {
        u8 padded[2][128], groups[64], bytes[64];
        const u8 *old = base + 2 * first, *new = data ? data + 2 * first : old;
        if (n - first < 64) {
            memset(padded, 0, sizeof padded);
            old = memcpy(padded[0], old, 2 * (n - first));
            new = memcpy(padded[1], new, 2 * (n - first));
        }
        for (size_t i = 0; i < 64; i++) groups[i] = (u8)(load_u16(old + 2 * i) >> shift);
        for (int bit = 0; bit < GROUP_BITS; bit++) marks->group[bit] = bit_of_each(groups, bit);
        if (!data) continue;
        for (size_t i = 0; i < 64; i++) bytes[i] = load_u16(old + 2 * i) != load_u16(new + 2 * i) ? 0xff : 0;
        marks->changed = bit_of_each(bytes, 7);
    }
}

INLINE u64 members(const Marks *marks, u32 group) {
    u64 mask = ~0ull;
    for (int bit = 0; bit < GROUP_BITS; bit++) mask &= marks->group[bit] ^ ((u64)(group >> bit & 1) - 1);
    return mask;
}

/* Lists the places of the group's next changes, and their ranks among its members. It stops at the end, or
   once it has BATCH, which it can exceed by up to 63. */
INLINE size_t list_changes(const Marks *marks, size_t words, Walk *walk, u32 *places, u32 *ranks) {
    size_t count = 0, word = walk->word;
    u32 before = walk->before, group = walk->group;
    while (word < words && count < BATCH) {
        /* Few words have a change in this group, and a branch on each would be mispredicted. */
        enum { STRETCH = 256 };
        u32 found[STRETCH], befores[STRETCH], n = 0;
        for (size_t stop = MIN(words, word + STRETCH); word < stop; word++) {
            u64 mask = members(marks + word, group);
            found[n] = (u32)word, befores[n] = before;
            n += (mask & marks[word].changed) != 0;
            before += (u32)__builtin_popcountll(mask);
        }
        for (u32 i = 0; i < n; i++) {
            if (count >= BATCH) {
                word = found[i], before = befores[i];
                break;
            }
            u64 mask = members(marks + found[i], group);
            for (u64 changed = mask & marks[found[i]].changed; changed; changed &= changed - 1, count++) {
                places[count] = found[i] * 64 + (u32)__builtin_ctzll(changed);
                ranks[count] = befores[i] + (u32)__builtin_popcountll(mask & (changed - 1) & ~changed);
            }
        }
    }
    walk->word = word, walk->before = before;
    return count;
}

/* The position of the set bit that has `rank` set bits below it. */
INLINE u32 select_bit(u64 mask, u32 rank) {
    u32 at = 0;
    _Pragma("GCC unroll 6") for (u32 half = 32; half; half /= 2) {
        u32 below = (u32)__builtin_popcountll(mask >> at & ((1ull << half) - 1)), past = 0 - (u32)(rank >= below);
        at += half & past;
        rank -= below & past;
    }
    return at;
}

/* Turns ascending ranks into places. False if the group has too few members. */
INLINE bool place_changes(const Marks *marks, size_t words, Walk *walk, size_t count, u32 *ranks) {
    size_t word = walk->word;
    u32 before = walk->before, group = walk->group;
    u64 mask = members(marks + word, group);
    for (size_t i = 0; i < count; i++) {
        while (ranks[i] >= before + (u32)__builtin_popcountll(mask)) {
            before += (u32)__builtin_popcountll(mask);
            if (++word == words) return false;
            mask = members(marks + word, group);
        }
        ranks[i] = (u32)(word * 64) + select_bit(mask, ranks[i] - before);
    }
    walk->word = word, walk->before = before;
    return true;
}
