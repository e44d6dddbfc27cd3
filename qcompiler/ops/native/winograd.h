// Winograd's F(2 x 2, 3 x 3): a "quartet" of 2 x 2 results from 16 products, not 36.
//
// It is for bytes that are widened to PAIRS anyway, as the transformed values still fit 16 bits,
// and for halves, which leave a float 13 bits to spare. Doubling the weights' transform keeps it
// whole, so sums come out as exactly four times their own.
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
    uint8_t inputs[]; // For each term, then each quartet: `term_pitch` bytes of channels.
};

INLINE int64_t term_pitch(const struct convolution *c) {
    int64_t size = is_float(c->input.type) ? 4 : 2;
    return (c->depth + LANES - 1) / LANES * LANES * size | 64; // An odd number of cache lines.
}

INLINE int64_t quartets_in(struct patch patch) {
    return (patch.height + 1) / 2 * ((patch.width + 1) / 2);
}

INLINE int64_t winograd_bytes(const struct convolution *c, int64_t quartets) {
    return sizeof(struct winograd) + TERMS * (quartets | 1) * term_pitch(c);
}

INLINE int is_plain_three(struct window_axis axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
}

// Whether it saves more than the transforms cost, and four times any integer sum fits 32 bits.
INLINE int suits_winograd(const struct convolution *c) {
    int64_t weight_zero = c->weight_zero + 128 * (c->weight_type != UINT8);
    int64_t largest = MAX(c->input_zero, 255 - c->input_zero) * MAX(weight_zero, 255 - weight_zero);
    return !c->bits && is_plain_three(c->rows) && is_plain_three(c->columns) &&
           c->depth >= 16 && MIN(c->output.height, c->output.width) >= 4 &&
           (c->input.type == FLOAT16 ||
            (c->input.type == UINT8 && 4 * 9 * c->depth * largest <= INT32_MAX));
}

// Each of the three transforms is one of these down the columns, and then along the rows.
#define FOR_INPUTS(a, b, c, d) {a - c, b + c, c - b, b - d}
#define FOR_WEIGHTS(a, b, c, unused) {a + a, a + c + b, a + c - b, c + c}
#define FOR_SUMS(a, b, c, d) {a + b + c, b - c - d}

// Transforms the square `FROM(y, x)` into `TO(y, x)`, of `side` values a side, in `lanes` lanes.
#define TRANSFORM(type, lanes, FOR, side, FROM, TO)                                       \
    INDEPENDENT for (int lane = 0; lane < (lanes); lane++) {                              \
        type down[4][side] = {FOR(FROM(0, 0), FROM(1, 0), FROM(2, 0), FROM(3, 0)),        \
                              FOR(FROM(0, 1), FROM(1, 1), FROM(2, 1), FROM(3, 1)),        \
                              FOR(FROM(0, 2), FROM(1, 2), FROM(2, 2), FROM(3, 2)),        \
                              FOR(FROM(0, 3), FROM(1, 3), FROM(2, 3), FROM(3, 3))};       \
        UNROLLED for (int y = 0; y < side; y++) {                                         \
            type row[] = FOR(down[0][y], down[1][y], down[2][y], down[3][y]);             \
            UNROLLED for (int x = 0; x < side; x++) TO(y, x, row[x]);                     \
        }                                                                                 \
    }

// `staged` has the patch's input, for whole quartets.
INLINE void transform_inputs(const struct convolution *c, struct winograd *w, struct patch patch,
                             const uint8_t *staged, int64_t pitch, int64_t row_pitch,
                             enum arithmetic kind) {
    int64_t plane = (quartets_in(patch) | 1) * term_pitch(c);
    int64_t bytes = c->depth * (kind == PAIRS ? 2 : 4);
    uint8_t *quartet = w->inputs;
    for (int64_t top = 0; top < patch.height; top += 2)
        for (int64_t left = 0; left < patch.width; left += 2, quartet += term_pitch(c))
            for (int64_t at = 0; at < bytes; at += 64) {
                const uint8_t *from = staged + top * row_pitch + left * pitch + at;
#define FROM(y, x) ((const value *)(from + y * row_pitch + x * pitch))[lane]
#define TO(y, x, term) ((value *)(quartet + at + (4 * y + x) * plane))[lane] = term
                if (kind == PAIRS) {
                    typedef int16_t value;
                    TRANSFORM(value, 32, FOR_INPUTS, 4, FROM, TO)
                } else {
                    typedef float value;
                    TRANSFORM(value, 16, FOR_INPUTS, 4, FROM, TO)
                }
#undef FROM
#undef TO
            }
}

// Fills the panels from `steps` steps of each tap. Stored taps are `tap_bytes` apart.
INLINE void transform_weights(const struct convolution *c, struct winograd *w, const uint8_t *from,
                              int64_t tap_bytes, int64_t steps, enum arithmetic kind,
                              enum set set) {
    for (int64_t first = 0; first < steps; first += WIDENED_STEPS) {
        int64_t count = MIN(steps - first, WIDENED_STEPS);
        for (int tap = 0; tap < 9; tap++) {
            const uint8_t *stored = from + tap * tap_bytes + first * 2 * LANES;
            if (kind == PAIRS) widen_quads(c, stored, count, w->widened[tap], set);
            else widen_halves(stored, count, w->widened[tap], NULL, set);
        }
        for (int64_t step = 0; step < count; step++) {
#define FROM(y, x) ((const value *)&w->widened[3 * y + MIN(x, 2)][step])[lane]
#define TO(y, x, term) ((value *)&w->panels[4 * y + x][first + step])[lane] = term
            if (kind == PAIRS) {
                typedef int16_t value;
                TRANSFORM(value, 2 * LANES, FOR_WEIGHTS, 4, FROM, TO)
            } else {
                typedef float value;
                TRANSFORM(value, LANES, FOR_WEIGHTS, 4, FROM, TO)
            }
#undef FROM
#undef TO
        }
    }
}

INLINE void transform_sums(const struct winograd *w, struct patch patch, words *sums,
                           enum arithmetic kind) {
    words unused;
    for (int64_t top = 0, quartet = 0; top < patch.height; top += 2)
        for (int64_t left = 0; left < patch.width; left += 2, quartet++) {
            words *to[2][2];
            UNROLLED for (int i = 0; i < 2; i++)
                UNROLLED for (int j = 0; j < 2; j++) {
                    int is_inside = top + i < patch.height && left + j < patch.width;
                    to[i][j] = is_inside ? &sums[(top + i) * patch.width + left + j] : &unused;
                }
#define FROM_INTS(y, x) w->sums[4 * y + x][quartet].ints[lane]
#define TO_INTS(y, x, fourfold) to[y][x]->ints[lane] = fourfold >> 2
#define FROM_FLOATS(y, x) w->sums[4 * y + x][quartet].floats[lane]
#define TO_FLOATS(y, x, fourfold) to[y][x]->floats[lane] = fourfold * 0.25f
            if (kind == PAIRS) TRANSFORM(int32_t, LANES, FOR_SUMS, 2, FROM_INTS, TO_INTS)
            else TRANSFORM(float, LANES, FOR_SUMS, 2, FROM_FLOATS, TO_FLOATS)
        }
}

// Gives the sums of one group of a patch whose inputs are transformed.
INLINE void winograd_sums(const struct convolution *c, struct winograd *w, struct patch patch,
                          const uint8_t *weights, int64_t tap_steps, int64_t lanes, words *sums,
                          struct streams load, enum arithmetic kind, enum set set) {
    int64_t offsets[WINOGRAD_STEPS], count = quartets_in(patch), pitch = term_pitch(c);
    int64_t tap_bytes = tap_steps * 2 * LANES;
    const uint8_t *quartets[MOST_QUARTETS];
    for (int64_t n = 0; n < count; n++) quartets[n] = w->inputs + n * pitch;
    struct product product = {quartets, offsets, .pixel_count = count, .lanes = lanes,
                              .has_fours = 1, .next = load};
    for (int64_t first = 0; first < tap_steps; first += WINOGRAD_STEPS) {
        product.steps = MIN(tap_steps - first, WINOGRAD_STEPS), product.accumulates = first;
        transform_weights(c, w, weights + first * 2 * LANES, tap_bytes, product.steps, kind, set);
        product.next.bytes = load.bytes * product.steps / (TERMS * tap_steps);
        for (int term = 0; term < TERMS; term++) {
            for (int64_t step = 0; step < product.steps; step++)
                offsets[step] = term * (count | 1) * pitch + 4 * (first + step);
            product.panel = (const uint8_t *)w->panels[term], product.sums = w->sums[term];
            multiply(&product, 0, kind, set);
            product.next.at += product.next.bytes;
        }
    }
    transform_sums(w, patch, sums, kind);
}
