/* The inner loops of grid.c, built per instruction set like those of loops.h. */
#include "codec.h"

enum { LAG_WINDOW = 256 };

INLINE int top_bits(size_t width, const u8 *data, size_t i) {
    return width == 2 ? load_u16(data + 2 * i) : (int)(load_u32(data + 4 * i) >> 16);
}

INLINE void compare_lags_of(size_t width, const u8 *data, size_t step, size_t lags, u32 *mismatch) {
    /* Differences of neighbours are free of the row's factor. */
    u8 slopes[MAX_PERIOD + LAG_WINDOW];
    for (size_t i = 0; i < lags * step + LAG_WINDOW; i++) {
        int slope = (top_bits(width, data, i + 1) - top_bits(width, data, i) + 1024) / 8;
        slopes[i] = (u8)(slope < 0 ? 0 : MIN(slope, 255));
    }
    for (size_t lag = 0; lag <= lags; lag++) {
        int sum = 0;
        for (size_t i = 0; i < LAG_WINDOW; i++) sum += __builtin_abs(slopes[i] - slopes[lag * step + i]);
        mismatch[lag] = (u32)sum;
    }
}

/* mismatch[lag] says how unlike its start the data is, lag * step elements on. */
INLINE void compare_lags(int dtype, const u8 *data, size_t step, size_t lags, u32 *mismatch) {
    if (dtype_width(dtype) == 4) compare_lags_of(4, data, step, lags, mismatch);
    else compare_lags_of(2, data, step, lags, mismatch);
}

INLINE void sum_grid_of(size_t width, const u8 *restrict data, size_t groups, size_t period, int *means,
                        int *restrict column_sums) {
    for (size_t g = 0, column = 0; g < groups; g++, data += GROUP * width) {
        int sum = 0;
        for (size_t i = 0; i < GROUP; i++) sum += top_bits(width, data, i);
        int mean = means[g] = sum / GROUP;
        for (size_t i = 0; i < GROUP; i++) column_sums[column + i] += top_bits(width, data, i) - mean;
        column += GROUP;
        if (column >= period) column -= period;
    }
}

/* Each group's mean, and each column's sum without those. Sums run over the period by up to GROUP columns. */
INLINE void sum_grid(int dtype, const u8 *data, size_t groups, size_t period, int *means, int *column_sums) {
    if (dtype_width(dtype) == 4) sum_grid_of(4, data, groups, period, means, column_sums);
    else sum_grid_of(2, data, groups, period, means, column_sums);
}

INLINE void predict_run(int dtype, u16 level, u8 row, const u8 *restrict columns, size_t n, u8 *restrict base) {
    if (dtype_width(dtype) == 4)
        for (size_t i = 0; i < n; i++) store_u32(base + 4 * i, (u32)grid_prediction(level, row, columns[i]) << 16);
    else
        for (size_t i = 0; i < n; i++) store_u16(base + 2 * i, grid_prediction(level, row, columns[i]));
}

/* Writes out the base that the grid stands for, for n elements from `first`. */
INLINE void predict(int dtype, const Grid *grid, size_t first, size_t n, u8 *base) {
    for (size_t i = first, column = first % grid->period; i < first + n;) {
        size_t run = MIN(MIN(GROUP - i % GROUP, grid->period - column), first + n - i);
        predict_run(dtype, grid->level, grid->rows[i / GROUP], grid->columns + column, run,
                    base + (i - first) * dtype_width(dtype));
        i += run;
        column = column + run == grid->period ? 0 : column + run;
    }
}
