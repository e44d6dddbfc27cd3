// Gathers each window of an 8-bit or 16-bit picture into the channels of one pixel.
#include "conv.h"
#include "scratch.h"

struct folding {
    struct image input, output;
    struct window_axis rows, columns;
    int64_t zero;
};

#define SLACK 64 // Copies here run past their end, onto bytes that are written later or never read.

// Copies `count` pixels of a row, from column `first`, side by side and with padding.
INLINE void read_line(const struct folding *f, int64_t batch, int64_t y, int64_t first,
                      int64_t count, uint8_t *to, int size) {
    int64_t pixel = f->input.channels * size;
    int64_t low = MAX(first, 0), high = MIN(first + count, f->input.width);
    if (y < 0 || y >= f->input.height || low >= high) {
        memset(to, f->zero, count * pixel);
        return;
    }
    struct row row = row_of(&f->input, batch, y, 0);
    memset(to, f->zero, (low - first) * pixel);
    to += (low - first) * pixel;
    if (row.is_flat) memcpy(to, pixel_at(&row, low), (high - low) * pixel);
    for (int64_t x = low; x < high && !row.is_flat; x++) {
        if (size == 1) load_bytes(&row, x, to + (x - low) * pixel, SET_PORTABLE);
        if (size == 2) load_words(&row, x, (uint16_t *)(to + (x - low) * pixel), SET_PORTABLE);
    }
    memset(to + (high - low) * pixel, f->zero, (first + count - high) * pixel);
}

typedef uint8_t __attribute__((vector_size(32), may_alias, aligned(1))) bytes32;

INLINE void spread(uint8_t *to, int64_t pitch, const uint8_t *from, int64_t step, int64_t count,
                   int bytes) {
    _Pragma("GCC unroll 4") for (; count; count--, to += pitch, from += step) {
        if (bytes == 32) *(bytes32 *)to = *(const bytes32 *)from;
        else memcpy(to, from, bytes);
    }
}

// Stores one group of channels of `width` pixels, which are `pitch` bytes apart.
INLINE void store_line(struct row row, const uint8_t *from, int64_t pitch, int64_t width,
                       int size) {
    int64_t x = 0;
    for (int64_t stop; size == 1 && !row.is_flat && x < width; x = stop) {
        stop = run_end(&row, x, width);
        spread(pixel_at(&row, x), LANES, from + x * pitch, pitch, stop - x, LANES);
    }
    for (; size == 2 && !row.is_flat && x + 1 < width; x += 2) {
        const uint16_t *even = (const void *)(from + x * pitch), *odd = even + pitch / 2;
        uint16_t *pair = (uint16_t *)pixel_at(&row, x);
        _Pragma("GCC ivdep") EACH_LANE pair[2 * lane] = even[lane], pair[2 * lane + 1] = odd[lane];
    }
    for (; x < width; x++) {
        if (size == 1) store_bytes(&row, x, from + x * pitch, SET_PORTABLE);
        if (size == 2) store_words(&row, x, (const uint16_t *)(from + x * pitch), SET_PORTABLE);
    }
}

INLINE uint32_t fold(const struct folding *arguments, uint32_t part, uint32_t parts, int size) {
    const struct folding own = *arguments, *f = &own; // A copy, which no store can alias.
    struct window_axis rows = f->rows, columns = f->columns;
    int64_t width = f->output.width, height = f->output.height, pixel = f->input.channels * size;
    int64_t reach = (width - 1) * columns.stride + (columns.kernel - 1) * columns.dilation + 1;
    int64_t runs = columns.dilation == 1 ? 1 : columns.kernel, run = columns.kernel / runs * pixel;
    int64_t pitch = round_up(f->output.channels * size + 32, 32), step = columns.stride * pixel;
    if (reach > INT32_MAX) return OUT_OF_MEMORY;
    uint8_t *gathered = scratch(width * pitch + reach * pixel + 2 * SLACK);
    if (!gathered) return OUT_OF_MEMORY;
    uint8_t *line = gathered + width * pitch + SLACK;

    int64_t lines = f->output.batches * height, end = share_start(lines, part + 1, parts);
    for (int64_t item = share_start(lines, part, parts); item < end; item++) {
        int64_t batch = item / height, y = item % height;
        for (int64_t tap = 0; tap < rows.kernel; tap++) {
            int64_t source = y * rows.stride + tap * rows.dilation - rows.before;
            read_line(f, batch, source, -columns.before, reach, line, size);
            for (int64_t index = 0; index < runs; index++) {
                const uint8_t *from = line + index * columns.dilation * pixel;
                uint8_t *to = gathered + (tap * runs + index) * run;
                if (run <= 16) spread(to, pitch, from, step, width, 16);
                for (int64_t at = 0; run > 16 && at < run; at += 32)
                    spread(to + at, pitch, from + at, step, width, 32);
            }
        }
        for (int64_t group = 0; group < groups_of(&f->output); group++)
            store_line(row_of(&f->output, batch, y, group), gathered + group * LANES * size, pitch,
                       width, size);
    }
    return 0;
}

INLINE uint32_t im2col(const struct folding *f, uint32_t part, uint32_t parts) {
    if (f->input.type == UINT8) return fold(f, part, parts, 1);
    return fold(f, part, parts, 2);
}

KERNEL(im2col)
