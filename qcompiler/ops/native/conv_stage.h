// Gathers what a patch reads from its blocks, pads it, and widens it to words.
#pragma once

#include "conv_plan.h"

// Stages 32 channels of a pixel. Any beyond its depth are overwritten by the next pixel.
INLINE void stage_lanes(const struct row *row, int64_t x, uint8_t *to, int type, int16_t zero,
                        enum arithmetic kind, enum set set) {
    if (kind == QUADS) return load_bytes(row, x, to, set);
    if (kind != PAIRS) return load_floats(row, x, (float *)to, type, set);
    load_shorts(row, x, (int16_t *)to, zero, type, set);
}

// Makes a staged pixel's last word whole. It may write on the next pixel too.
INLINE void pad_word(uint8_t *to, int64_t bytes, uint8_t fill) {
    uint64_t fills = fill * 0x0101010101010101u;
    if (bytes > 8) memset(to, fill, bytes);
    else if (bytes) memcpy(to, &fills, 8);
}

// Stages neighbours in blocks of bytes. The last group goes first, as it may run over.
INLINE void stage_run(struct row row, int64_t x, int64_t count, uint8_t *staged, int64_t pitch,
                      int64_t depth, int64_t rest, int zero, enum arithmetic kind, enum set set) {
    int64_t element = kind == QUADS ? 1 : 2, group = (depth - 1) / LANES;
    row.lanes = LANES;
    for (row.blocks += group; group >= 0; group--, row.blocks--, rest = 0) {
        const uint8_t *from = pixel_at(&row, x), *end = from + count * LANES;
        for (uint8_t *to = staged; from < end; from += LANES, to += pitch) {
            if (kind == QUADS) copy_lanes(to + group * LANES, from, 1, set);
            else widen_bytes(&row, from, (int16_t *)to + group * LANES, zero, set);
            pad_word(to + depth * element, rest, kind == QUADS ? zero : 0);
        }
    }
}

INLINE void stage_float_run(struct row row, int64_t x, int64_t count, float *staged, int64_t pitch,
                            int64_t depth, int64_t rest, enum set set) {
    int64_t group = (depth - 1) / LANES;
    row.lanes = LANES, row.is_flat = 0;
    for (row.blocks += group; group >= 0; group--, row.blocks--)
        load_float_run(&row, x, x + count, staged + group * LANES, pitch, depth - group * LANES,
                       FLOAT16, set);
    // A short last group's weights are zeros, but a NaN times zero is still a NaN.
    for (int64_t n = 0; rest && n < count; n++) memset(staged + n * pitch + depth, 0, rest);
}

// Lists the pixels of a patch that is not staged.
INLINE void point_at(const struct convolution *c, struct plan *p, struct patch patch) {
    const uint8_t **next = p->pixels;
    int64_t stride = c->columns.stride, end = (patch.left + patch.width) * stride;
    for (int64_t y = patch.top; y < patch.top + patch.height; y++) {
        struct row row = row_of(&c->input, patch.batch, y * c->rows.stride, 0);
        for (int64_t x = patch.left * stride; x < end;) {
            const uint8_t *pixel = pixel_at(&row, x);
            for (int64_t stop = run_end(&row, x, end); x < stop; x += stride)
                *next++ = pixel, pixel += stride * LANES;
        }
    }
}

INLINE void stage(const struct convolution *c, struct plan *p, struct patch patch,
                  enum activations activations, enum arithmetic kind, enum set set) {
    const struct image input = c->input;
    int64_t element = kind == QUADS ? 1 : kind == PAIRS ? 2 : 4, pitch = p->pitch;
    int64_t first = c->form == GROUPED ? patch.group * c->depth : 0;
    int64_t depth = MIN(c->depth, input.channels - first);
    int64_t rest = p->tap_steps * 4 - depth * element;
    int64_t columns = staged_size(c->columns, p->columns, patch.width), *sources = p->sources;
    int type = activations == OF_BYTES ? UINT8 : activations == OF_SHORTS ? INT16 : input.type;
    int zero = c->input_zero, fill = kind == QUADS ? zero : 0;
    for (int64_t at = 0; at < columns; at++)
        sources[at] = source_of(c->columns, p->columns, patch.left, at);
    for (int64_t line = 0; line < staged_size(c->rows, p->rows, patch.height); line++) {
        int64_t y = source_of(c->rows, p->rows, patch.top, line);
        uint8_t *to = p->staged + line * p->row_pitch;
        if (y < 0 || y >= input.height) {
            memset(to, fill, columns * pitch);
            continue;
        }
        const struct row start = row_of(&input, patch.batch, y, first / LANES);
        for (int64_t at = 0; at < columns; at++, to += pitch) {
            int64_t x = sources[at], channel = 0;
            if (x < 0 || x >= input.width) {
                memset(to, fill, pitch);
                continue;
            }
            int64_t most = p->columns.is_apart ? 1 : MIN(columns - at, input.width - x);
            if (type == FLOAT16 && input.is_flat && !rest && depth % LANES == 0) {
                for (int64_t n = 0; n < most; n++)
                    load_flat_groups(&start, x + n, (float *)(to + n * pitch), depth, type, set);
                at += most - 1, to += (most - 1) * pitch;
                continue;
            }
            if (activations != OF_SHORTS && !input.is_flat) {
                int64_t count = activations == OF_BYTES ? run_end(&start, x, x + most) - x : most;
                if (activations == OF_BYTES)
                    stage_run(start, x, count, to, pitch, depth, rest, zero, kind, set);
                else
                    stage_float_run(start, x, count, (float *)to, pitch / 4, depth, rest, set);
                at += count - 1, to += (count - 1) * pitch;
                continue;
            }
            struct row row = start;
            row.lanes = LANES;
            if (activations == OF_FLOATS)
                channel = load_flat_groups(&row, x, (float *)to, depth, type, set);
            row.blocks += channel / LANES;
            for (int64_t end = input.is_flat ? depth - LANES + 1 : depth; channel < end;
                 channel += LANES, row.blocks++)
                stage_lanes(&row, x, to + channel * element, type, zero, kind, set);
            if (channel < depth) {
                row.lanes = depth - channel;
                stage_lanes(&row, x, to + channel * element, type, zero, kind, set);
            }
            pad_word(to + depth * element, rest, fill);
        }
    }
    for (int64_t y = 0, n = 0; y < patch.height; y++) {
        const uint8_t *line = p->staged + y * p->rows.result_step * p->row_pitch;
        for (int64_t x = 0; x < patch.width; x++)
            p->pixels[n++] = line + x * p->columns.result_step * pitch;
    }
}
