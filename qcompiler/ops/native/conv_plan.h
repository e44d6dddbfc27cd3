// Cuts a convolution into patches, and lays out the memory that one is made in.
#pragma once

#include "amx.h"
#include "conv_results.h"
#include "scratch.h"
#include "winograd.h"

#define FEWEST_PIXELS 48       // Any fewer, and making panels takes a noticeable share.
#define STAGED_BYTES (192 << 10) // What stays in an L2 cache, beside the weights going by.
#define AMX_STAGED_BYTES (768 << 10) // Its hosts have 2 MB.
#define PANEL_STEPS 128        // No more than this many pairs of 16 x 8 bits fit a 32-bit sum.

enum activations { OF_BYTES, OF_SHORTS, OF_FLOATS };
enum method { PLAIN, IN_PLACE, BY_WINOGRAD, BY_AMX };

// How an axis is staged: every position in reach, or each result's taps apart if that takes fewer.
struct span {
    int64_t result_step, tap_step, is_apart;
};

struct plan {
    int64_t height, width; // Of a whole patch.
    struct span rows, columns;
    int64_t element, pitch, row_pitch; // The bytes of a staged element, pixel and row.
    int64_t tap_steps, steps;
    uint8_t *staged;
    int64_t *offsets, *sources;
    words *panel, *sums;
    wide_sums *totals;
    struct streams next; // What is left of this thread's share of the next load.
    float next_rate;     // Its bytes for each step of each pixel.
    enum method method;
    void *workings; // A `struct winograd`, or the weights of AMX's chunks.
    ON_AMX(struct tiling tiling;)
    const uint8_t *pixels[MOST_PIXELS];
    int32_t pixel_excess[MOST_PIXELS];
};

INLINE int64_t staged_size(struct window_axis axis, struct span span, int64_t count) {
    return (count - 1) * span.result_step + (axis.kernel - 1) * span.tap_step + 1;
}

INLINE struct span span_of(struct window_axis axis, int64_t count) {
    struct span shared = {axis.stride, axis.dilation, 0}, apart = {axis.kernel, 1, 1};
    return staged_size(axis, shared, count) <= count * axis.kernel ? shared : apart;
}

// The position in the input of staged position `at`, when the first result is `first`.
INLINE int64_t source_of(struct window_axis axis, struct span span, int64_t first, int64_t at) {
    if (span.is_apart) at = at / axis.kernel * axis.stride + at % axis.kernel * axis.dilation;
    return first * axis.stride - axis.before + at;
}

INLINE int64_t pieces_of(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

// The size of even pieces of `size`, none of them much over `most`.
INLINE int64_t even_piece(int64_t size, int64_t most) {
    return pieces_of(size, pieces_of(size, most));
}

// Threads share out items: each group of channels of each patch.
INLINE int64_t items_of(const struct image *output, const struct plan *p) {
    return output->batches * pieces_of(output->height, p->height) *
           pieces_of(output->width, p->width) * groups_of(output);
}

INLINE int is_pointwise(struct window_axis axis, int64_t results, int64_t size) {
    return axis.kernel == 1 && axis.before == 0 && (results - 1) * axis.stride < size;
}

// Whether bytes can be multiplied where they lie: nothing is padded, and each group of channels is
// as far from the first in every block.
INLINE int suits_in_place(const struct convolution *c) {
    const struct image *in = &c->input;
    if (in->is_flat || c->form == GROUPED || !is_pointwise(c->rows, c->output.height, in->height) ||
        !is_pointwise(c->columns, c->output.width, in->width))
        return 0;
    int64_t groups = groups_of(in), uneven = 0;
    uint8_t *const *first = in->blocks;
    uint8_t *const *end = first + in->batches * in->block_rows * in->block_columns * groups;
    for (uint8_t *const *own = first + groups; groups > 1 && own < end; own += groups)
        for (int64_t group = 1; group < groups; group++)
            uneven |= (own[group] - own[0]) ^ (first[group] - first[0]);
    return !uneven;
}

// Sizes the patches to suit the caches, and then lower if some threads would stand idle.
INLINE void size_patches(const struct convolution *c, struct plan *p, int64_t pixel_bytes,
                         uint32_t parts) {
    int by_winograd = p->method == BY_WINOGRAD;
    int64_t spread =
        MIN(c->rows.stride, c->rows.kernel) * MIN(c->columns.stride, c->columns.kernel);
    int64_t room = p->method == BY_AMX ? AMX_STAGED_BYTES : STAGED_BYTES << by_winograd;
    int64_t most = MIN(MAX(room / (pixel_bytes * spread), FEWEST_PIXELS), MOST_PIXELS) & ~7;
    int64_t height = c->form == BATCHED ? 1 : c->output.height, rows = by_winograd ? 2 : 1;
    int64_t widest = MAX(most / height, 32) & ~7;
    // One thread must store both of two 16-bit neighbours, so patches start at even columns.
    p->width = round_up(even_piece(c->output.width, widest), height == 1 ? 8 : 2);
    // A column of whole blocks is read and written in the order that it lies in.
    if (p->method == IN_PLACE && height >= 8 && c->output.width > 16) p->width = rows = 8;
    if (!by_winograd) p->width = MIN(p->width, c->output.width); // It stages whole quartets.
    p->height = round_up(even_piece(height, MAX(most / p->width / rows, 1) * rows), rows);
#if HAS_AMX
    if (p->method == BY_AMX) p->height = MIN(p->height, MOST_TILES / pieces_of(p->width, TILE));
#endif
    while (p->height > rows && p->height * p->width >= FEWEST_PIXELS) {
        int64_t items = items_of(&c->output, p);
        if (items % parts == 0 || items > 3 * parts) break;
        p->height = round_up((p->height + 1) / 2, rows);
    }
}

static int make_plan(const struct convolution *c, struct plan *p, int64_t element, uint32_t parts) {
    int64_t unit = element == 4 ? 1 : c->weight_type == INT16 ? 2 : 4;
    int64_t bytes = round_up(c->depth, unit) * element;
    p->element = element;
    p->pitch = bytes % 512 ? bytes : bytes + 64; // Or pixels would fight over the same cache sets.
    p->tap_steps = bytes / 4;
    p->steps = c->rows.kernel * c->columns.kernel * p->tap_steps;

    size_patches(c, p, bytes, parts);
    p->rows = span_of(c->rows, p->height);
    p->columns = span_of(c->columns, p->width);

    int64_t columns = staged_size(c->columns, p->columns, p->width);
    p->row_pitch = columns * p->pitch;
    int64_t fixed = (PANEL_STEPS + 3 * MOST_PIXELS) * sizeof(words);
    if (p->method == BY_WINOGRAD) fixed += winograd_bytes(c, p->height * p->width / 4);
    ON_AMX(if (p->method == BY_AMX) fixed += CHUNKS_AT_ONCE * 2 * TILE * sizeof(words);)
    int64_t tables = round_up((p->steps + columns) * sizeof(int64_t), 64);
    int64_t staged = staged_size(c->rows, p->rows, p->height) * p->row_pitch;
    ON_AMX(if (p->method == BY_AMX) staged += TILE * p->columns.result_step * p->pitch;)
    uint8_t *memory = scratch(fixed + tables + staged + 2 * sizeof(words));
    if (!memory) return 0;
    p->panel = (words *)memory;
    p->sums = p->panel + PANEL_STEPS;
    p->totals = (wide_sums *)(p->sums + MOST_PIXELS);
    p->workings = p->totals + MOST_PIXELS;
    p->offsets = (int64_t *)(memory + fixed);
    p->sources = p->offsets + p->steps;
    p->staged = memory + fixed + tables;

    int64_t *offset = p->offsets, tap_steps = p->tap_steps;
    if (p->method == IN_PLACE) {
        for (int64_t at = 0; at < bytes; at += 4)
            *offset++ = c->input.blocks[at / LANES] - c->input.blocks[0] + at % LANES;
        return 1;
    }
    for (int64_t y = 0; y < c->rows.kernel; y++)
        for (int64_t x = 0; x < c->columns.kernel; x++) {
            int64_t tap = y * p->rows.tap_step * p->row_pitch + x * p->columns.tap_step * p->pitch;
            for (int64_t step = 0; step < tap_steps; step++) *offset++ = tap + 4 * step;
        }
    return 1;
}
