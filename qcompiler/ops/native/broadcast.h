// Walks a result in runs, and offers each operand as a run in the same order: in place where it has
// the result's shape and layout, and else gathered. `elementwise/walk.py` makes the plan.
#pragma once

#include "kernel.h"

enum { RANK = 6, MOST_OPERANDS = 5, LONGEST_RUN = 2048, BLOCK_CHANNELS = 32, ROW_BYTES = 256 };

// How to find a tensor's elements. A stride is 0 along a dimension that it broadcasts.
struct route {
    int64_t is_gathered, has_table, size;
    int64_t period;        // In a flat result: the elements after which its values repeat.
    int64_t strides[RANK]; // Between elements of a flat result, or else between blocks.
    int64_t row, pair, column, channel; // The bytes between neighbours inside a block.
};

struct plan {
    int64_t runs;
    int64_t run_length;          // For a flat result.
    int64_t rows, columns;       // The extent of a block, or 0 for a flat result.
    int64_t channels_outermost;
    int64_t shape[RANK];
    int64_t operands;
    struct route routes[]; // The result's, then each operand's.
};

struct walk {
    const struct plan *plan;
    uint8_t *places[]; // For each route, the first element or a table of blocks.
};

// One run. A gathered operand is kept for as long as the runs ask for the same values.
struct cursor {
    int64_t length;
    int64_t next_run, index[4]; // Of the block after the last one sought.
    int is_shallow;             // Whether every other group is padding.
    uint8_t *data[1 + MOST_OPERANDS];
    struct held {
        const uint8_t *source;
        int64_t rows, columns;
    } held[1 + MOST_OPERANDS];
    _Alignas(64) uint8_t gathered[MOST_OPERANDS][LONGEST_RUN * sizeof(int64_t)];
};

INLINE void begin_walk(const struct walk *walk, struct cursor *cursor) {
    memset(cursor, 0, offsetof(struct cursor, gathered));
    for (int at = 1; at <= walk->plan->operands; at++)
        if (walk->plan->rows && walk->plan->routes[at].is_gathered)
            memset(cursor->gathered[at - 1], 0, LONGEST_RUN);
}

INLINE void repeat(uint8_t *restrict to, const uint8_t *from, int64_t count, int size) {
    uint64_t value = 0;
    memcpy(&value, from, size);
    for (int64_t at = 0; at < count; at++) memcpy(to + at * size, &value, size);
}

INLINE void gather_run(uint8_t *to, const uint8_t *from, const struct route *route,
                       const int64_t *shape, int64_t first, int64_t count) {
    int64_t index[RANK], size = route->size;
    for (int dim = RANK - 1; dim >= 0; first /= shape[dim--]) {
        index[dim] = first % shape[dim];
        from += index[dim] * route->strides[dim];
    }
    while (count) {
        int64_t length = MIN(count, shape[RANK - 1] - index[RANK - 1]);
        if (route->strides[RANK - 1]) memcpy(to, from, length * size);
        else if (size == 1) memset(to, *from, length);
        else if (size == 2) repeat(to, from, length, 2);
        else if (size == 4) repeat(to, from, length, 4);
        else repeat(to, from, length, 8);
        to += length * size, count -= length;
        from -= index[RANK - 1] * route->strides[RANK - 1], index[RANK - 1] = 0;
        for (int dim = RANK - 2; dim >= 0; dim--) {
            from += route->strides[dim];
            if (++index[dim] < shape[dim]) break;
            from -= shape[dim] * route->strides[dim], index[dim] = 0;
        }
    }
}

INLINE void seek_run(const struct walk *walk, struct cursor *cursor, int64_t run) {
    const struct plan *plan = walk->plan;
    int64_t first = run * plan->run_length;
    cursor->length = MIN(plan->run_length, plan->routes[0].period - first);
    for (int at = 0; at <= plan->operands; at++) {
        const struct route *route = &plan->routes[at];
        if (!route->is_gathered) {
            cursor->data[at] = walk->places[at] + first * route->size;
            continue;
        }
        cursor->data[at] = cursor->gathered[at - 1];
        struct held *held = &cursor->held[at];
        if (held->source && held->rows == first % route->period) continue;
        *held = (struct held){walk->places[at], first % route->period, 0};
        gather_run(cursor->data[at], held->source, route, plan->shape, first, cursor->length);
    }
}

INLINE void gather_bytes(uint8_t *restrict to, const uint8_t *from, int64_t columns,
                         int64_t channels, const struct route *source) {
    int64_t step = source->column;
    if (!source->channel)
        for (int64_t x = 0; x < columns; x++) memset(to + 32 * x, from[x * step], BLOCK_CHANNELS);
    else if (channels == BLOCK_CHANNELS)
        for (int64_t x = 0; x < columns; x++) memcpy(to + 32 * x, from + x * step, BLOCK_CHANNELS);
    else
        for (int64_t x = 0; x < columns; x++) memcpy(to + 32 * x, from + x * step, channels);
}

// A block of 16-bit elements holds each channel of two columns side by side.
INLINE void interleave(uint32_t *restrict to, const uint8_t *left, const uint8_t *right,
                       int64_t channels, int stride) {
    for (int64_t at = 0; at < channels; at++) {
        uint16_t low, high;
        memcpy(&low, left + at * stride, 2), memcpy(&high, right + at * stride, 2);
        to[at] = low | (uint32_t)high << 16;
    }
}

INLINE void gather_words(uint8_t *to, const uint8_t *from, int64_t columns, int64_t channels,
                         const struct route *source) {
    for (int64_t x = 0; x < columns; x += 2, to += 128, from += source->pair) {
        const uint8_t *right = x + 1 < columns ? from + source->column : from;
        if (source->channel == 0) interleave((uint32_t *)to, from, right, BLOCK_CHANNELS, 0);
        else if (source->channel == 2) interleave((uint32_t *)to, from, right, channels, 2);
        else interleave((uint32_t *)to, from, right, channels, 4);
    }
}

INLINE void gather_block(uint8_t *to, struct held part, int64_t channels,
                         const struct route *source) {
    for (int64_t y = 0; y < part.rows; y++, to += ROW_BYTES, part.source += source->row)
        if (y && !source->row) memcpy(to, to - ROW_BYTES, ROW_BYTES);
        else if (source->size == 1) gather_bytes(to, part.source, part.columns, channels, source);
        else gather_words(to, part.source, part.columns, channels, source);
}

INLINE void seek_block(const struct walk *walk, struct cursor *cursor, uint32_t run) {
    const struct plan *plan = walk->plan;
    const int64_t *shape = plan->shape + RANK - 4;
    int64_t chunk[4] = {1, plan->rows, plan->columns, BLOCK_CHANNELS}, index[4], extent[4];
    int carry = 1, has_jumped = run != cursor->next_run;
    cursor->next_run = run + 1;
    UNROLLED for (int digit = 3; digit >= 0; digit--) {
        int dim = plan->channels_outermost ? (digit + 3) % 4 : digit;
        uint32_t blocks = (shape[dim] + chunk[dim] - 1) >> __builtin_ctzll(chunk[dim]);
        index[dim] = cursor->index[digit];
        if (has_jumped) index[dim] = run % blocks, run /= blocks;
        extent[dim] = MIN(chunk[dim], shape[dim] - index[dim] * chunk[dim]);
        int64_t next = index[dim] + carry;
        carry = next == blocks;
        cursor->index[digit] = carry ? 0 : next;
    }
    cursor->is_shallow = plan->routes[0].size == 2 && extent[3] <= BLOCK_CHANNELS / 2;
    // Padding at the end of a block is left out.
    cursor->length = (plan->rows > 1 ? extent[1] * plan->columns : extent[2]) * BLOCK_CHANNELS;
    for (int at = 0; at <= plan->operands; at++) {
        const struct route *route = &plan->routes[at];
        int64_t offset = 0;
        for (int dim = 0; dim < 4; dim++) offset += index[dim] * route->strides[RANK - 4 + dim];
        uint8_t *place = walk->places[at];
        place = route->has_table ? ((uint8_t **)place)[offset] : place + offset;
        cursor->data[at] = route->is_gathered ? cursor->gathered[at - 1] : place;
        struct held *held = &cursor->held[at];
        if (!route->is_gathered ||
            (held->source == place && held->rows >= extent[1] && held->columns >= extent[2]))
            continue;
        *held = (struct held){place, extent[1], extent[2]};
        gather_block(cursor->data[at], *held, extent[3], route);
    }
}

// Go through the runs in rising order, as a short last one gathers too little for the others.
INLINE void seek(const struct walk *walk, struct cursor *cursor, int64_t run) {
    if (walk->plan->rows) seek_block(walk, cursor, run);
    else seek_run(walk, cursor, run);
}
