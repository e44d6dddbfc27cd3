// The arguments of a convolution. `convolution/kernels.py` fills them in.
#pragma once

#include "float_runs.h"
#include "multiply.h"

enum { INT64 = 9 }; // An element type beyond those of `enum element`.
enum form { DENSE, GROUPED, BATCHED };

struct window_axis {
    int64_t kernel, stride, dilation, before;
};

struct convolution {
    struct image input, output, partial; // `partial.blocks` is NULL if there are no earlier sums.
    struct window_axis rows, columns;
    // For each 32 output channels: each tap or matrix, then `depth` rounded up to whole words.
    const uint8_t *weights;
    int64_t weight_type, weight_zero, weight_height, weight_width, depth;
    int64_t bits; // Of narrow weights, whose words hold 32 / bits of the depth. Or else 0.
    const uint8_t *table; // A scaling table, or a float's bias and any scales.
    int64_t table_rows, form, rounding, input_zero, output_zero;
    double low, high;
    struct load next;
};

#define MOST_PIXELS 256 // In a patch.

// Some results of one batch and one group of channels.
struct patch {
    int64_t batch, top, left, height, width, group;
};

// Runs the statement for each pixel `x` of each `row` of a patch; `n` counts them.
#define EACH_PIXEL(image, patch, ...)                                          \
    for (int64_t y = 0, n = 0; y < (patch).height; y++) {                      \
        struct row row = row_of(image, (patch).batch, (patch).top + y, (patch).group); \
        for (int64_t x = (patch).left; x < (patch).left + (patch).width; x++, n++) { \
            __VA_ARGS__;                                                       \
        }                                                                      \
    }
