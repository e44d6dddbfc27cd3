// Winograd's F(2 x 2, 3 x 3), in integers: a "quartet" of 2 x 2 results from 16 products, not 36.
//
// It is for bytes that are widened to PAIRS anyway, as the transformed values still fit 16 bits.
// Doubling the weights' transform keeps it whole, so sums come out as exactly four times their own.
#pragma once

#include "conv_panels.h"

#define TERMS 16         // The transformed values of a quartet's input, or of a 3 x 3 filter.
#define WINOGRAD_STEPS 64 // In one panel of each term.
#define WIDENED_STEPS 8
#define MOST_QUARTETS (MOST_PIXELS / 4)
#define INDEPENDENT _Pragma("GCC ivdep")

// The spare rows keep the terms out of each other's cache sets.
struct winograd {
    words panels[TERMS][WINOGRAD_STEPS + 1], sums[TERMS][MOST_QUARTETS + 1];
    words widened[9][WIDENED_STEPS];
    int16_t inputs[]; // For each term, then each quartet: `term_pitch` channels.
};

INLINE int64_t term_pitch(const struct convolution *c) {
    return (c->depth + LANES - 1) / LANES * LANES | LANES; // An odd number of cache lines.
}

INLINE int64_t quartets_in(struct patch patch) {
    return (patch.height + 1) / 2 * ((patch.width + 1) / 2);
}

INLINE int64_t winograd_bytes(const struct convolution *c, int64_t quartets) {
    return sizeof(struct winograd) + TERMS * (quartets | 1) * term_pitch(c) * sizeof(int16_t);
}

INLINE int is_plain_three(struct window_axis axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
}

// Whether it saves more than the transforms cost, and four times any sum fits 32 bits.
INLINE int suits_winograd(const struct convolution *c) {
    int64_t weight_zero = c->weight_zero + 128 * (c->weight_type != UINT8);
    int64_t largest = MAX(c->input_zero, 255 - c->input_zero) * MAX(weight_zero, 255 - weight_zero);
    return !c->bits && is_plain_three(c->rows) && is_plain_three(c->columns) &&
           c->depth >= 16 && MIN(c->output.height, c->output.width) >= 4 &&
           4 * 9 * c->depth * largest <= INT32_MAX;
}

// Each of the three transforms is one of these down the columns, and then along the rows.
#define FOR_INPUTS(a, b, c, d) {a - c, b + c, c - b, b - d}
#define FOR_WEIGHTS(a, b, c) {a + a, a + c + b, a + c - b, c + c}
#define FOR_SUMS(a, b, c, d) {a + b + c, b - c - d}

// `staged` has the patch's input, for whole quartets. Its pitches are in elements.
INLINE void transform_inputs(const struct convolution *c, struct winograd *w, struct patch patch,
                             const int16_t *staged, int64_t pitch, int64_t row_pitch) {
    int64_t plane = (quartets_in(patch) | 1) * term_pitch(c);
    int16_t *quartet = w->inputs;
    for (int64_t y = 0; y < patch.height; y += 2)
        for (int64_t x = 0; x < patch.width; x += 2, quartet += term_pitch(c))
            for (int64_t channel = 0; channel < c->depth; channel += LANES) {
                const int16_t *from = staged + y * row_pitch + x * pitch + channel;
                int16_t *to = quartet + channel;
                INDEPENDENT EACH_LANE {
#define AT(y, x) from[y * row_pitch + x * pitch + lane]
#define COLUMN(x) FOR_INPUTS(AT(0, x), AT(1, x), AT(2, x), AT(3, x))
                    int16_t down[4][4] = {COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3)};
#undef COLUMN
#undef AT
                    UNROLLED for (int i = 0; i < 4; i++) {
                        int16_t row[] = FOR_INPUTS(down[0][i], down[1][i], down[2][i], down[3][i]);
                        UNROLLED for (int j = 0; j < 4; j++)
                            to[(4 * i + j) * plane + lane] = row[j];
                    }
                }
            }
}

// Fills the panels from `steps` steps of each tap. Stored taps are `tap_bytes` apart.
INLINE void transform_weights(const struct convolution *c, struct winograd *w, const uint8_t *from,
                              int64_t tap_bytes, int64_t steps, enum set set) {
    for (int64_t first = 0; first < steps; first += WIDENED_STEPS) {
        int64_t count = MIN(steps - first, WIDENED_STEPS);
        for (int tap = 0; tap < 9; tap++)
            widen_quads(c, from + tap * tap_bytes + first * 2 * LANES, count, w->widened[tap], set);
        for (int64_t step = 0; step < count; step++)
            INDEPENDENT for (int at = 0; at < 2 * LANES; at++) {
#define AT(y, x) w->widened[3 * y + x][step].shorts[at]
#define COLUMN(x) FOR_WEIGHTS(AT(0, x), AT(1, x), AT(2, x))
                int16_t down[3][4] = {COLUMN(0), COLUMN(1), COLUMN(2)};
#undef COLUMN
#undef AT
                UNROLLED for (int i = 0; i < 4; i++) {
                    int16_t row[] = FOR_WEIGHTS(down[0][i], down[1][i], down[2][i]);
                    UNROLLED for (int j = 0; j < 4; j++)
                        w->panels[4 * i + j][first + step].shorts[at] = row[j];
                }
            }
    }
}

INLINE void transform_sums(const struct winograd *w, struct patch patch, words *sums) {
    words unused;
    for (int64_t y = 0, quartet = 0; y < patch.height; y += 2)
        for (int64_t x = 0; x < patch.width; x += 2, quartet++) {
            int32_t *to[2][2];
            UNROLLED for (int i = 0; i < 2; i++)
                UNROLLED for (int j = 0; j < 2; j++) {
                    int is_inside = y + i < patch.height && x + j < patch.width;
                    to[i][j] = is_inside ? sums[(y + i) * patch.width + x + j].ints : unused.ints;
                }
            INDEPENDENT EACH_LANE {
#define AT(y, x) w->sums[4 * y + x][quartet].ints[lane]
#define COLUMN(x) FOR_SUMS(AT(0, x), AT(1, x), AT(2, x), AT(3, x))
                int32_t down[4][2] = {COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3)};
#undef COLUMN
#undef AT
                UNROLLED for (int i = 0; i < 2; i++) {
                    int32_t row[] = FOR_SUMS(down[0][i], down[1][i], down[2][i], down[3][i]);
                    to[i][0][lane] = row[0] >> 2, to[i][1][lane] = row[1] >> 2;
                }
            }
        }
}

// Gives the sums of one group of a patch whose inputs are transformed.
INLINE void winograd_sums(const struct convolution *c, struct winograd *w, struct patch patch,
                          const uint8_t *weights, int64_t tap_steps, int64_t lanes, words *sums,
                          enum set set) {
    int64_t offsets[WINOGRAD_STEPS], count = quartets_in(patch);
    int64_t pitch = term_pitch(c) * sizeof(int16_t);
    const uint8_t *quartets[MOST_QUARTETS];
    for (int64_t n = 0; n < count; n++) quartets[n] = (const uint8_t *)w->inputs + n * pitch;
    struct product product = {quartets, offsets, .pixel_count = count, .lanes = lanes};
    for (int64_t first = 0; first < tap_steps; first += WINOGRAD_STEPS) {
        product.steps = MIN(tap_steps - first, WINOGRAD_STEPS), product.accumulates = first;
        transform_weights(c, w, weights + first * 2 * LANES, tap_steps * 2 * LANES, product.steps,
                          set);
        for (int term = 0; term < TERMS; term++) {
            for (int64_t step = 0; step < product.steps; step++)
                offsets[step] = term * (count | 1) * pitch + 4 * (first + step);
            product.panel = (const uint8_t *)w->panels[term], product.sums = w->sums[term];
            multiply(&product, PAIRS, set);
        }
    }
    transform_sums(w, patch, sums);
}
