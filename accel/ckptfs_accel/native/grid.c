/* Predicts a non-negative matrix, such as Adam's second moment, as a row factor times a column factor.

   A float's top 16 bits are close to its logarithm, so the product is a sum there. No shape is known here: the
   row length is found in the data, and groups of GROUP elements stand in for rows. */
#include "codec.h"

enum {
    MIN_ELEMENTS = 1 << 14,
    MIN_ROWS = 12, /* fewer would not pay for the column factors */
    LAG_STEP = 8,  /* another row length is found through its multiple */
    MULTIPLES = 6,
};

static bool looks_non_negative(const u8 *data, size_t width, size_t n) {
    for (size_t i = 0; i < 64; i++)
        if (data[i * (n - 1) / 63 * width + width - 1] >> 7) return false;
    return true;
}

static u32 mean_over_multiples(const u32 *mismatch, size_t lags, size_t lag) {
    u32 sum = 0, count = 0;
    for (size_t m = lag; m <= lags && count < MULTIPLES; m += lag) sum += mismatch[m], count++;
    return sum / count;
}

static size_t find_period(const Kernels *k, int dtype, const u8 *data, size_t n) {
    u32 mismatch[MAX_PERIOD / LAG_STEP + 1];
    size_t lags = MIN(n / MIN_ROWS, MAX_PERIOD) / LAG_STEP, best = lags;
    u64 total = 0;
    /* The middle, because the first rows of an embedding are seldom typical. */
    k->compare_lags(dtype, data + n / 2 * dtype_width(dtype), LAG_STEP, lags, mismatch);
    for (size_t lag = GROUP / LAG_STEP; lag <= lags; lag++) {
        total += mismatch[lag];
        if (mismatch[lag] < mismatch[best]) best = lag;
    }
    /* Multiples of the row length match as well as it does, and its half only half as well. */
    u64 typical = total / (lags - GROUP / LAG_STEP + 1);
    u64 good = (2 * (u64)mean_over_multiples(mismatch, lags, best) + typical) / 3;
    for (size_t lag = GROUP / LAG_STEP; lag < best; lag++)
        if (best % lag == 0 && mean_over_multiples(mismatch, lags, lag) <= good) return lag * LAG_STEP;
    return best * LAG_STEP;
}

static u8 to_factor(int offset) {
    int steps = (offset + FACTOR_STEP / 2 + 128 * FACTOR_STEP) / FACTOR_STEP;
    return (u8)(steps < 0 ? 0 : MIN(steps, 255));
}

bool grid_suits(int dtype, const u8 *data, size_t size) {
    size_t n = size / dtype_width(dtype);
    return takes_grid(dtype) && n >= MIN_ELEMENTS && n <= MAX_GRID &&
           looks_non_negative(data, dtype_width(dtype), n);
}

size_t grid_fit(const Kernels *k, int dtype, const u8 *data, size_t size, u8 *scratch, u8 *grid) {
    size_t n = size / dtype_width(dtype), period = find_period(k, dtype, data, n), whole = n / GROUP;
    int *column_sums = (int *)scratch, *means = column_sums + period + GROUP;
    memset(column_sums, 0, (period + GROUP) * sizeof(int));
    k->sum_grid(dtype, data, whole, period, means, column_sums);
    for (size_t c = 0; c < GROUP; c++) column_sums[c] += column_sums[period + c];
    means[whole] = means[whole - 1];

    u64 level = 0;
    for (size_t g = 0; g < whole; g++) level += (u64)means[g];
    level /= whole;
    store_u16(grid, (u16)period);
    store_u16(grid + 2, (u16)level);
    u8 *rows = grid + GRID_HEADER, *columns = rows + grid_groups(n);
    for (size_t g = 0; g < grid_groups(n); g++) rows[g] = to_factor(means[g] - (int)level);
    int full_rows = (int)(whole * GROUP / period);
    for (size_t c = 0, more = whole * GROUP % period; c < period; c++)
        columns[c] = to_factor(column_sums[c] / (full_rows + (c < more)));
    return GRID_HEADER + grid_groups(n) + period;
}
