/* One copy of the inner loops for each instruction set, so that one binary suits every machine. */
#include "grid_loops.h"
#include "loops.h"

#include "grouped_loops.h"

#define DEFINE(NAME, TARGET, SUPPORTED)                                                                       \
    static bool NAME##_supported(void) { return SUPPORTED; }                                                  \
    TARGET static u32 NAME##_split(int dtype, int map, const u8 *data, const u8 *base, size_t n, u8 *planes) { \
        return split(dtype, map, data, base, n, planes);                                                      \
    }                                                                                                         \
    TARGET static void NAME##_merge(int dtype, int map, const u8 *const *planes, const u8 *base, size_t n,    \
                                    u8 *data) {                                                               \
        merge(dtype, map, planes, base, n, data);                                                             \
    }                                                                                                         \
    TARGET static u8 *NAME##_write_lane(const u64 *table, const u8 *symbols, size_t lane, size_t n, u8 *out) { \
        return write_lane(table, symbols, lane, n, out);                                                      \
    }                                                                                                         \
    TARGET static void NAME##_read_lanes(const u16 *table, const u8 *in, size_t size, size_t *bit, size_t n,  \
                                         u8 *out) {                                                           \
        read_lanes(table, in, size, bit, n, out);                                                             \
    }                                                                                                         \
    TARGET static size_t NAME##_compact(const u8 *plane, size_t n, u8 common, u8 *mask, u8 *others) {         \
        return compact(plane, n, common, mask, others);                                                       \
    }                                                                                                         \
    TARGET static void NAME##_compare_lags(int dtype, const u8 *data, size_t step, size_t lags, u32 *out) {   \
        compare_lags(dtype, data, step, lags, out);                                                           \
    }                                                                                                         \
    TARGET static void NAME##_sum_grid(int dtype, const u8 *data, size_t groups, size_t period, int *means,   \
                                       int *column_sums) {                                                    \
        sum_grid(dtype, data, groups, period, means, column_sums);                                            \
    }                                                                                                         \
    TARGET static void NAME##_predict(int dtype, const Grid *grid, size_t first, size_t n, u8 *base) {        \
        predict(dtype, grid, first, n, base);                                                                 \
    }                                                                                                         \
    TARGET static void NAME##_mark_groups(const u8 *data, const u8 *base, size_t n, int shift, Marks *marks) {\
        mark_groups(data, base, n, shift, marks);                                                             \
    }                                                                                                         \
    TARGET static size_t NAME##_list_changes(const Marks *marks, size_t words, Walk *walk, u32 *places,       \
                                             u32 *ranks) {                                                    \
        return list_changes(marks, words, walk, places, ranks);                                               \
    }                                                                                                         \
    TARGET static bool NAME##_place_changes(const Marks *marks, size_t words, Walk *walk, size_t count,       \
                                            u32 *ranks) {                                                     \
        return place_changes(marks, words, walk, count, ranks);                                               \
    }                                                                                                         \
    TARGET static size_t NAME##_count_bits(const u8 *mask, size_t size) { return count_bits(mask, size); }    \
    TARGET static void NAME##_expand(const u8 *mask, const u8 *others, u8 common, size_t n, u8 *plane) {      \
        expand(mask, others, common, n, plane);                                                               \
    }

#define ENTRY(NAME)                                                                                           \
    {#NAME, NAME##_supported, NAME##_split, NAME##_merge, NAME##_write_lane, NAME##_read_lanes,               \
     NAME##_compact, NAME##_count_bits, NAME##_expand, NAME##_compare_lags, NAME##_sum_grid, NAME##_predict,  \
     NAME##_mark_groups, NAME##_list_changes, NAME##_place_changes}

DEFINE(baseline, , true) /* SSE2 on x86-64, Neon on Arm */

#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
#define HAS_AVX2 (HAS("avx2") && HAS("bmi") && HAS("bmi2") && HAS("popcnt")) /* LZCNT came with BMI2 */
#define AVX2 "avx2,bmi,bmi2,lzcnt,popcnt"
DEFINE(avx2, __attribute__((target(AVX2))), HAS_AVX2)
/* Asking for VBMI also leaves out the early AVX-512 cores, which slow down when they use it. */
DEFINE(avx512, __attribute__((target(AVX2 ",avx512f,avx512bw,avx512vl,avx512vbmi"))),
       HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512vbmi"))
const Kernels KERNELS[] = {ENTRY(baseline), ENTRY(avx2), ENTRY(avx512), {0}};

#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <sys/auxv.h>
DEFINE(sve, __attribute__((target("+sve"))), (getauxval(AT_HWCAP) & HWCAP_SVE) != 0)
const Kernels KERNELS[] = {ENTRY(baseline), ENTRY(sve), {0}};

#else
const Kernels KERNELS[] = {ENTRY(baseline), {0}};
#endif
