// Slides a window over an image, one group of channels at a time. Input rows are widened once, into
// a ring of padded lines, so that what computes a row of results knows no layout and no border.
// `sliding.py` fills in `struct sliding`, and sees to it that the ring fits.
#pragma once

#include "float_runs.h"

#define RING_BYTES (1 << 20)
#define MAX_RING_LINES 256
#define LONGEST_LINE 1024

struct axis {
    int64_t kernel, stride, dilation, before;
};

struct sliding {
    struct image input, output;
    struct axis down, across;
    int64_t ring_lines;  // A power of two, no less than the rows that a window spans.
    int64_t strip;       // Results in a row that are computed at once: an even number.
    int64_t multiplier;  // Result channel c reads input channel (c + phase) / multiplier.
    int64_t phase;
    int64_t zero; // Is taken off integers.
    double fill;  // What padding then holds.
};

// Some results in one row. Integers are widened to int16_t, and floats to float.
struct strip {
    const uint8_t *lines[MAX_RING_LINES]; // For each row of the window, from its first column.
    struct row results;
    int64_t group, y, x, count;
};

// Sets up for a group of channels, or computes a strip.
typedef void strip_function(const struct sliding *, const struct strip *, void *state, int type,
                            enum set);

INLINE int64_t widened_bytes(int type) {
    return LANES * (is_float(type) ? 4 : type == BYTES ? 1 : 2);
}

INLINE void widen(const struct row *row, int64_t x, void *to, int zero, int type, enum set set) {
    if (is_float(type))
        load_floats(row, x, to, type, set);
    else
        load_shorts(row, x, to, zero, type, set);
}

INLINE void fill_line(uint8_t *line, int64_t start, int64_t end, double fill, int type) {
    for (int64_t x = start; x < end; x++) {
        if (is_float(type))
            EACH_LANE((float *)line)[x * LANES + lane] = fill;
        else if (type == BYTES)
            memset(line + x * LANES, (int)fill, LANES);
        else
            EACH_LANE((int16_t *)line)[x * LANES + lane] = fill;
    }
}

// Gives each lane the input channel that it reads. Those of one group lie in two input groups.
static void repeat_channels(const struct sliding *a, int64_t batch, int64_t y, int64_t group,
                            int64_t start, int64_t end, uint8_t *to, int type) {
    int64_t first = (group * LANES + a->phase) / a->multiplier / LANES, size = widened_bytes(type);
    struct row rows[] = {
        row_of(&a->input, batch, y, first),
        row_of(&a->input, batch, y, MIN(first + 1, groups_of(&a->input) - 1)),
    };
    int source[LANES];
    EACH_LANE source[lane] = (group * LANES + lane + a->phase) / a->multiplier - first * LANES;
    for (int64_t x = start; x < end; x++, to += size) {
        union {
            float floats[2 * LANES];
            int16_t shorts[2 * LANES];
        } both;
        for (int half = 0; half <= source[LANES - 1] / LANES; half++)
            widen(&rows[half], x, (uint8_t *)&both + half * size, a->zero, type, SET_PORTABLE);
        if (is_float(type))
            EACH_LANE((float *)to)[lane] = both.floats[source[lane]];
        else
            EACH_LANE((int16_t *)to)[lane] = both.shorts[source[lane]];
    }
}

// Widens `length` pixels of row `y`, from column `first`.
INLINE void stage_line(const struct sliding *a, int64_t batch, int64_t y, int64_t group,
                       int64_t first, int64_t length, uint8_t *line, int type, enum set set) {
    int64_t start = MIN(MAX(-first, 0), length), size = widened_bytes(type);
    int64_t end = MAX(MIN(a->input.width - first, length), start);
    fill_line(line, 0, start, a->fill, type);
    fill_line(line, end, length, a->fill, type);
    if (type != BYTES && a->multiplier > 1)
        return repeat_channels(a, batch, y, group, first + start, first + end,
                               line + start * size, type);
    struct row row = row_of(&a->input, batch, y, group);
    int zero = a->zero;
    line += start * size;
    if (is_float(type))
        return load_float_run(&row, first + start, first + end, (float *)line, LANES,
                              a->input.channels - group * LANES, type, set);
    for (int64_t x = first + start; x < first + end;) {
        if (type == INT16) {
            widen(&row, x++, line, zero, type, set);
            line += size;
            continue;
        }
        const uint8_t *pixel = pixel_at(&row, x);
        for (int64_t stop = run_end(&row, x, first + end); x < stop; x++) {
            fetch_below(pixel);
            if (type == BYTES)
                load_lanes(&row, pixel, line, 1, set);
            else
                widen_bytes(&row, pixel, (int16_t *)line, zero, set);
            pixel += row.pixel_bytes;
            line += size;
        }
    }
}

INLINE void slide(const struct sliding *a, uint32_t part, uint32_t parts, strip_function *set_up,
                  strip_function *compute, void *state, int type, enum set set) {
    uint8_t ring[RING_BYTES] ALIGNED;
    int64_t held[MAX_RING_LINES], height = a->output.height, width = a->output.width;
    int64_t strips = (width + a->strip - 1) / a->strip, columns = a->output.batches * strips;
    int64_t total = groups_of(&a->output) * columns * height;
    int64_t end = share_start(total, part + 1, parts);
    struct axis down = a->down, across = a->across;
    struct strip strip;
    strip.group = -1;
    for (int64_t at = share_start(total, part, parts); at < end;) {
        int64_t column = at / height % columns, group = at / height / columns;
        int64_t batch = column / strips;
        if (group != strip.group) {
            strip.group = group;
            set_up(a, &strip, state, type, set);
        }
        strip.x = column % strips * a->strip;
        strip.count = MIN(a->strip, width - strip.x);
        int64_t first = strip.x * across.stride - across.before;
        int64_t span = (across.kernel - 1) * across.dilation + 1;
        int64_t length = (strip.count - 1) * across.stride + span;
        int64_t line_bytes = length * widened_bytes(type);
        uint8_t *padding = ring + a->ring_lines * line_bytes;
        // Lanes that are never loaded must not hold subnormal numbers, which are slow.
        if (is_float(type) && a->input.channels - group * LANES <= LANES / 2)
            memset(ring, 0, padding - ring);
        fill_line(padding, 0, length, a->fill, type);
        for (int64_t slot = 0; slot < a->ring_lines; slot++) held[slot] = -1;
        for (strip.y = at % height; strip.y < height && at < end; strip.y++, at++) {
            for (int64_t tap = 0; tap < down.kernel; tap++) {
                int64_t y = strip.y * down.stride + tap * down.dilation - down.before;
                int64_t slot = y & (a->ring_lines - 1);
                uint8_t *line = y >= 0 && y < a->input.height ? ring + slot * line_bytes : padding;
                if (line != padding && held[slot] != y) {
                    stage_line(a, batch, y, group, first, length, line, type, set);
                    held[slot] = y;
                }
                strip.lines[tap] = line;
            }
            strip.results = row_of(&a->output, batch, strip.y, group);
            compute(a, &strip, state, type, set);
        }
    }
}
