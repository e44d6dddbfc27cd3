// Takes a patch's sums to stored results, or hands them on as partial sums.
#pragma once

#include "conv.h"
#include "requantize.h"

typedef int64_t wide_sums[LANES];

INLINE struct output_range range_of(const struct convolution *c) {
    return (struct output_range){c->output_zero, c->low, c->high};
}

INLINE const struct scaling *scaling_of(const struct convolution *c, int64_t group) {
    return (const struct scaling *)(c->table + group * c->table_rows * sizeof(words));
}

// Results that lie side by side, 32 bytes for each pixel. There is room for an even number.
struct stretch {
    uint8_t *to;
    int64_t pixels;
};

// Lists where a patch's results go: straight to their blocks, or to `spare` if they are flat.
INLINE struct stretch *list_stretches(const struct image *output, struct patch patch,
                                      uint8_t *spare, struct stretch *next) {
    if (output->is_flat) {
        *next = (struct stretch){spare, patch.height * patch.width};
        return next + 1;
    }
    // Whole rows of a block follow on from each other.
    if (output->row_bytes == patch.width * LANES && patch.left % 8 == 0 && patch.top % 8 == 0) {
        for (int64_t y = 0; y < patch.height; y += 8) {
            struct row row = row_of(output, patch.batch, patch.top + y, patch.group);
            *next++ = (struct stretch){pixel_at(&row, patch.left), 8 * MIN(patch.height - y, 8)};
        }
        return next;
    }
    for (int64_t y = 0, end = patch.left + patch.width; y < patch.height; y++) {
        struct row row = row_of(output, patch.batch, patch.top + y, patch.group);
        for (int64_t x = patch.left; x < end; x += next++->pixels)
            *next = (struct stretch){pixel_at(&row, x), run_end(&row, x, end) - x};
    }
    return next;
}

#define EACH_STRETCH for (; stretch < end; sums += stretch++->pixels)

#if defined(__x86_64__)
enum scaled { ONCE, TWICE, BY_REALS };

// Defines `scale_bytes_SET`. It makes four vectors at a time, which may take a spare row of sums.
// Of a shallow group, only the first half of each pixel is worked out.
#define SCALE_BYTES(set, target, vector, mm)                                                       \
    target INLINE void scale_stretches_##set(                                                      \
        const words *sums, const words *bias, const struct scaling *table, const double *reals,    \
        struct output_range range, const struct stretch *stretch, const struct stretch *end,       \
        enum scaled how, int is_shallow) {                                                         \
        enum { ROW = sizeof(words) / sizeof(vector) };                                             \
        typedef vector __attribute__((aligned(1))) stored;                                         \
        struct shortcut_##set by[ROW];                                                             \
        vector add[ROW], s[4] = {0};                                                               \
        UNROLLED for (int v = 0; v < ROW; v++) {                                                   \
            by[v] = load_shortcut_##set(table, v * LANES / ROW);                                   \
            add[v] = ((const vector *)bias)[v];                                                    \
        }                                                                                          \
        EACH_STRETCH {                                                                             \
            const vector *from = (const vector *)sums, *stop = from + stretch->pixels * ROW;       \
            for (uint8_t *to = stretch->to; from < stop; from += 4, to += sizeof(vector)) {        \
                UNROLLED for (int i = 0; i < 4; i++) {                                             \
                    if (is_shallow && i % ROW >= ROW / 2) continue;                                \
                    s[i] = mm##_add_epi32(from[i], add[i % ROW]);                                  \
                    s[i] = how == BY_REALS ? scale_float_##set(s[i], reals + i % ROW * LANES / ROW)\
                                           : scale_##set(s[i], &by[i % ROW], how == ONCE);         \
                }                                                                                  \
                *(stored *)to = to_bytes_##set(s[0], s[1], s[2], s[3], range);                     \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
    target __attribute__((noinline)) static void scale_bytes_##set(                                \
        const words *sums, const words *bias, const struct scaling *table, const double *reals,    \
        struct output_range range, const struct stretch *stretch, const struct stretch *end,       \
        enum scaled how, int is_shallow) {                                                         \
        UNROLLED for (enum scaled each = ONCE; each <= BY_REALS; each++)                           \
            UNROLLED for (int half = 0; half < 2; half++)                                          \
                if (how == each && is_shallow == half)                                             \
                    scale_stretches_##set(sums, bias, table, reals, range, stretch, end, each,     \
                                          half);                                                   \
    }

SCALE_BYTES(avx512, AVX512, __m512i, _mm512)
SCALE_BYTES(avx2, AVX2, __m256i, _mm256)
#endif

INLINE void scale_bytes(const struct convolution *c, words *restrict sums, int lanes,
                        const words *restrict bias, const struct scaling *restrict table,
                        const struct stretch *stretch, const struct stretch *end, enum set set) {
    struct output_range range = range_of(c);
    double reals[LANES];
    int is_real = c->rounding == ROUND_FLOAT;
    if (is_real) EACH_LANE reals[lane] = lane < lanes ? real_multiplier(table, lane) : 0;
#if defined(__x86_64__)
    enum scaled how = is_real ? BY_REALS : rounds_once(table, lanes, range) ? ONCE : TWICE;
    if (set >= SET_AVX512)
        return scale_bytes_avx512(sums, bias, table, reals, range, stretch, end, how, lanes <= 16);
    if (set == SET_AVX2)
        return scale_bytes_avx2(sums, bias, table, reals, range, stretch, end, how, lanes <= 16);
#endif
    if (is_real) {
        EACH_STRETCH for (int64_t n = 0; n < stretch->pixels; n++) {
            uint8_t *restrict to = stretch->to + n * LANES;
            EACH_LANE to[lane] =
                to_stored(scale_float(sums[n].ints[lane] + bias->ints[lane], reals[lane]), range);
        }
        return;
    }
    struct scaler by;
    load_scaler(table, &by);
    EACH_STRETCH for (int64_t n = 0; n < stretch->pixels; n++) {
        EACH_LANE sums[n].ints[lane] += bias->ints[lane];
        scale_to_bytes(sums[n].ints, &by, range, stretch->to + n * LANES);
    }
}

// `excess` is what the sums hold too much of, in each channel. `spare` has room for the results.
INLINE void finish_bytes(const struct convolution *c, struct patch patch, int lanes, words *sums,
                         const words *excess, uint8_t *spare, enum set set) {
    words other;
    if (c->partial.blocks)
        EACH_PIXEL(&c->partial, patch, load_ints(&row, x, other.ints, INT32, set);
                   EACH_LANE sums[n].ints[lane] += other.ints[lane]);
    if (c->output.type == INT32) {
        EACH_PIXEL(&c->output, patch, EACH_LANE sums[n].ints[lane] -= excess->ints[lane];
                   store_ints(&row, x, sums[n].ints, INT32, set));
        return;
    }
    const struct scaling *table = scaling_of(c, patch.group);
    EACH_LANE other.ints[lane] = table->bias[lane] - excess->ints[lane];
    struct stretch first[MOST_PIXELS], *end = list_stretches(&c->output, patch, spare, first);
    scale_bytes(c, sums, lanes, &other, table, first, end, set);
    if (c->output.is_flat)
        EACH_PIXEL(&c->output, patch, store_bytes(&row, x, spare + n * LANES, set));
}

INLINE void scale_shorts(const struct convolution *c, const struct scaling *table,
                         const int64_t *sums, int32_t *to) {
    struct output_range range = range_of(c);
    const int32_t *bias_high = ((const struct wide_scaling *)table)->bias_high;
    int64_t totals[LANES];
    if (c->table_rows == 3)
        EACH_LANE totals[lane] = (int32_t)(sums[lane] + table->bias[lane]);
    else
        EACH_LANE totals[lane] =
            sums[lane] + ((uint64_t)bias_high[lane] << 32 | (uint32_t)table->bias[lane]);
    if (c->rounding == ROUND_FLOAT)
        EACH_LANE to[lane] = scale_float(totals[lane], real_multiplier(table, lane));
    else if (c->rounding == ROUND_DOUBLE)
        EACH_LANE to[lane] =
            scale_double(totals[lane], table->mantissa[lane], table->exponent[lane]);
    else
        EACH_LANE to[lane] = scale_wide(totals[lane], table->mantissa[lane], table->exponent[lane]);
    EACH_LANE to[lane] = to_stored(to[lane], range);
}

INLINE void finish_shorts(const struct convolution *c, struct patch patch, wide_sums *sums,
                          enum set set) {
    wide_sums earlier;
    words scaled;
    if (c->partial.blocks)
        EACH_PIXEL(&c->partial, patch, load_some(earlier, pixel_at(&row, x), row.lanes, 8, set);
                   EACH_LANE sums[n][lane] += earlier[lane]);
    if (c->output.type == INT64) {
        EACH_PIXEL(&c->output, patch, store_some(pixel_at(&row, x), sums[n], row.lanes, 8, set));
        return;
    }
    const struct scaling *table = scaling_of(c, patch.group);
    EACH_PIXEL(&c->output, patch, scale_shorts(c, table, sums[n], scaled.ints);
               store_ints(&row, x, scaled.ints, INT16, set));
}

INLINE void finish_floats(const struct convolution *c, struct patch patch, int lanes, words *sums,
                          enum set set) {
    words other;
    if (c->partial.blocks)
        EACH_PIXEL(&c->partial, patch, load_floats(&row, x, other.floats, FLOAT32, set);
                   EACH_LANE sums[n].floats[lane] += other.floats[lane]);
    int is_last = c->output.type == c->input.type;
    struct epilogue epilogue = {.low = -INFINITY, .high = INFINITY};
    if (is_last) epilogue.low = c->low, epilogue.high = c->high;
    if (is_last) load_some(epilogue.bias, c->table + patch.group * sizeof(words), lanes, 4, set);
    if (is_last && c->bits) {
        const float *scales = (const float *)c->table + c->output.channels;
        load_some(other.floats, scales + patch.group * LANES, lanes, 4, set);
        for (int64_t n = 0; n < patch.height * patch.width; n++)
            EACH_LANE sums[n].floats[lane] *= other.floats[lane];
    }
    for (int64_t y = 0; y < patch.height; y++, sums += patch.width) {
        struct row row = row_of(&c->output, patch.batch, patch.top + y, patch.group);
        store_float_run(&row, patch.left, patch.left + patch.width, sums->floats, lanes, &epilogue,
                        c->output.type, set);
    }
}
