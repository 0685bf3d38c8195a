/* Passes over raw bytes that produce no stream. */
#include "codec.h"

bool all_equal(const u8 *data, size_t size, u8 value) {
    return !size || (data[0] == value && !memcmp(data, data + 1, size - 1));
}

size_t count_nans(int dtype, const u8 *data, size_t size) {
    size_t nans = 0;
    u64 above = dtype_nan_above(dtype);
#define COUNT(T)                                                                                              \
    if (dtype_width(dtype) == sizeof(T))                                                                      \
        for (size_t i = 0, n = size / sizeof(T); i < n;) {                                                    \
            T some = 0; /* as narrow as an element, so that vectors hold many */                              \
            for (size_t end = MIN(n, i + 128); i < end; i++) some += (T)is_nan_##T(load_##T(data + i * sizeof(T)), (T)above); \
            nans += some;                                                                                     \
        }
    COUNT(u8)
    COUNT(u16)
    COUNT(u32)
    COUNT(u64)
    return nans;
}

/* A cut falls where the gear hash of the last WINDOW bytes has CUT_BITS leading zeros: on average 256 KiB past
   the minimum. Changing any of this, or the table, loses dedup against data that is already stored. */
enum { MIN_CUT = 64 << 10, MAX_CUT = 2 << 20, CUT_BITS = 18, WINDOW = 64 };

static u64 gear[256];

void scan_init(void) {
    for (u64 i = 0; i < 256; i++) { /* SplitMix64 from seed 0 */
        u64 z = (i + 1) * 0x9e3779b97f4a7c15ull;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
        z = (z ^ z >> 27) * 0x94d049bb133111ebull;
        gear[i] = z ^ z >> 31;
    }
}

size_t cut_point(const u8 *data, size_t size) {
    if (size <= MIN_CUT) return size;
    size = MIN(size, MAX_CUT);
    u64 hash = 0;
    for (size_t i = MIN_CUT - WINDOW; i < MIN_CUT; i++) hash = 2 * hash + gear[data[i]];
    _Pragma("GCC unroll 8") for (size_t i = MIN_CUT; i < size; i++) {
        if (__builtin_expect(hash < 1ull << (64 - CUT_BITS), 0)) return i;
        hash = 2 * hash + gear[data[i]];
    }
    return size;
}
