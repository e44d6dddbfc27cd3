// Widens rows along the channels into a buffer, so that their arithmetic knows no layout.
#pragma once

#include "pixels.h"

#define LONGEST_ROW (1 << 16)

typedef int32_t __attribute__((may_alias)) any_bits; // An integer, or a float taken for one.

union buffer {
    int32_t ints[LONGEST_ROW];
    float floats[LONGEST_ROW];
};

// Neighbouring rows. Each step takes them all, so that one's latencies hide behind the others'.
struct rows {
    union buffer *buffer;
    int64_t count, depth, pitch; // The pitch is the depth in whole groups of lanes.
    struct row results;
    int64_t x;
};

#define BATCH_VALUES 4096 // They stay in the L1 cache.
#define EACH_ROW for (int64_t n = 0; n < rows->count; n++)
#define INTS (rows->buffer->ints + n * rows->pitch)
#define FLOATS (rows->buffer->floats + n * rows->pitch)
#define EACH_GROUP for (int64_t c = 0; c < rows->pitch; c += LANES)

// Works on the rows in place, and stores what it makes.
typedef void rows_function(const void *arguments, const struct rows *, int type, enum set);

INLINE struct row group_at(struct row row, int64_t channel, int64_t depth) {
    row.blocks += channel / LANES;
    if (row.is_flat) row.lanes = MIN(depth - channel, LANES);
    return row;
}

INLINE void load_rows(const struct rows *rows, struct row first, int type, enum set set) {
    int64_t c = 0;
    EACH_ROW c = load_flat_groups(&first, rows->x + n, FLOATS, rows->depth, type, set);
    for (; c < rows->depth; c += LANES) {
        struct row row = group_at(first, c, rows->depth);
        if (is_float(type)) EACH_ROW load_floats(&row, rows->x + n, FLOATS + c, type, set);
        else EACH_ROW load_ints(&row, rows->x + n, INTS + c, type, set);
    }
}

INLINE void store_rows(const struct rows *rows, int type, enum set set) {
    int64_t c = 0;
    EACH_ROW c = store_flat_groups(&rows->results, rows->x + n, FLOATS, rows->depth, type, set);
    for (; c < rows->depth; c += LANES) {
        struct row row = group_at(rows->results, c, rows->depth);
        if (is_float(type)) EACH_ROW store_floats(&row, rows->x + n, FLOATS + c, type, set);
        else EACH_ROW store_ints(&row, rows->x + n, INTS + c, type, set);
    }
}

INLINE void each_row(const void *arguments, uint32_t part, uint32_t parts, rows_function *compute,
                     int type, enum set set) {
    const struct image *in = arguments, *out = in + 1;
    union buffer buffer ALIGNED;
    struct rows rows = {&buffer, .depth = in->channels, .pitch = groups_of(in) * LANES};
    int64_t pieces = (in->width + PIECE - 1) / PIECE, most = MAX(BATCH_VALUES / rows.pitch, 1);
    EACH_OF_SHARE(at, in->batches * in->height * pieces) {
        int64_t first = at % pieces * PIECE, end = MIN(first + PIECE, in->width);
        int64_t y = at / pieces % in->height, batch = at / pieces / in->height;
        rows.results = row_of(out, batch, y, 0);
        for (rows.x = first; rows.x < end; rows.x += most) {
            rows.count = MIN(end - rows.x, most);
            load_rows(&rows, row_of(in, batch, y, 0), type, set);
            compute(arguments, &rows, type, set);
        }
    }
}

// Fills the last group of lanes with a value, and returns the depth with them.
INLINE int64_t fill_lanes(any_bits *values, int64_t depth, int32_t value) {
    int64_t whole = (depth - 1) / LANES * LANES;
    int32_t used = depth - whole;
    if (used == LANES) return depth;
    EACH_LANE values[whole + lane] = value ^ ((values[whole + lane] ^ value) & -(lane < used));
    return whole + LANES;
}

INLINE int32_t highest(const any_bits *values, int64_t padded) {
    int32_t peak = INT32_MIN;
    for (int64_t c = 0; c < padded / LANES * LANES; c++) peak = MAX(peak, values[c]);
    return peak;
}

// Turns the bits of a float into an integer that is ordered alike, and back.
INLINE int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

INLINE int is_nan(int32_t bits) { return (bits & INT32_MAX) > 0x7F800000; }

INLINE float sum_of_lanes(const float *lanes) {
    typedef float __attribute__((vector_size(32), aligned(4), may_alias)) eight;
    const eight *eights = (const eight *)lanes;
    eight s = (eights[0] + eights[2]) + (eights[1] + eights[3]);
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

#define ROWS(function, suffix, type)                                                         \
    INLINE void function##_##suffix(const void *a, uint32_t part, uint32_t parts, enum set set) { \
        each_row(a, part, parts, function, type, set);                                       \
    }                                                                                        \
    PIXEL_KERNEL(function##_##suffix)
