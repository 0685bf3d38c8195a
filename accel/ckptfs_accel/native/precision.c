/* Between fp32 and the 16-bit floats. Stored chunks depend on every bit of these results, NaNs' included. */
#include "codec.h"

INLINE u32 bits_of(float value) { return load_u32((const u8 *)&value); }

INLINE float float_of(u32 bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE u32 choose(bool first, u32 a, u32 b) { return (a & (0 - (u32)first)) | (b & ((u32)first - 1)); }

INLINE u16 to_f16(u32 x) {
    int size = (int)(x & 0x7fffffff);
    /* Beside 0.5, a float's last place is that of fp16's subnormals, so the sum does the rounding. */
    u32 small = bits_of(float_of((u32)size) + 0.5f) - bits_of(0.5f);
    u32 normal = ((u32)size - 0x38000000 + 0xfff + (x >> 13 & 1)) >> 13;
    u32 large = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return (u16)((x >> 16 & 0x8000) | choose(size < 0x38800000, small, choose(size < 0x47800000, normal, large)));
}

void narrow(int dtype, const u8 *restrict masters, size_t n, u8 *restrict out) {
    if (dtype == F16) {
        for (size_t i = 0; i < n; i++) store_u16(out + 2 * i, to_f16(load_u32(masters + 4 * i)));
        return;
    }
    for (size_t i = 0; i < n; i++) {
        u32 x = load_u32(masters + 4 * i);
        store_u16(out + 2 * i, (u16)((x + 0x7fff + (x >> 16 & 1)) >> 16));
    }
}

void widen_f16(const u8 *restrict halves, size_t n, u8 *restrict out) {
    for (size_t i = 0; i < n; i++) {
        u32 x = load_u16(halves + 2 * i);
        int size = (int)(x & 0x7fff);
        u32 normal = ((u32)size << 13) + choose(size < 0x7c00, 0x38000000, 0x70000000);
        store_u32(out + 4 * i, (x & 0x8000) << 16 | choose(size < 0x400, bits_of((float)size * 0x1p-24f), normal));
    }
}
