// Reads and writes at indices that are computed. See gather.py and update.py.
#include "kernel.h"

#define ERROR_FATAL 2
#define ROWS_AT_ONCE 256

struct arguments {
    char *output;
    int64_t batches, outer, count, bytes;
    const char *table;
    int64_t rows, row_bytes;
    const char *indices;
    int64_t index_bytes, terms, strides[];
};

struct update {
    char *output;
    const char *input, *update;
    int64_t element_bytes;
    const char *start;
    int64_t index_bytes, rank;
    struct {
        int64_t size, length, origin, latest; // Of the tile, and of the update.
    } dims[];
};

INLINE int64_t index_at(const char *indices, int64_t bytes, int64_t position) {
    int16_t narrow;
    int32_t medium;
    int64_t wide;
    const char *from = indices + position * bytes;
    if (bytes == 2) return memcpy(&narrow, from, 2), narrow;
    if (bytes == 4) return memcpy(&medium, from, 4), medium;
    return memcpy(&wide, from, 8), wide;
}

// Returns where the row of one look-up begins, or -1 if it is outside the table.
INLINE int64_t row_offset(const struct arguments *a, int64_t lookup) {
    int64_t row = 0;
    for (int64_t term = 0; term < a->terms; term++) {
        int64_t index = index_at(a->indices, a->index_bytes, lookup * a->terms + term);
        if (index < 0 || index >= a->rows) return -1;
        if ((row += index * a->strides[term]) >= a->rows) return -1;
    }
    return row * a->row_bytes;
}

INLINE void copy_rows(char *to, const char *from, const int64_t *offsets, int64_t count,
                      int64_t bytes) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from + offsets[i], bytes);
}

uint32_t gather_portable(const struct arguments *a, uint32_t part, uint32_t parts) {
    int by_table = a->outer > a->count;
    int64_t split = by_table ? a->outer : a->count, bytes = a->bytes;
    int64_t start = share_start(split, part, parts), stop = share_start(split, part + 1, parts);
    int64_t first_table = by_table ? start : 0, tables_end = by_table ? stop : a->outer;
    int64_t first_lookup = by_table ? 0 : start, lookups_end = by_table ? a->count : stop;
    for (int64_t batch = 0; batch < a->batches; batch++) {
        for (int64_t at = first_lookup; at < lookups_end; at += ROWS_AT_ONCE) {
            int64_t offsets[ROWS_AT_ONCE], count = MIN(ROWS_AT_ONCE, lookups_end - at);
            for (int64_t i = 0; i < count; i++)
                if ((offsets[i] = row_offset(a, batch * a->count + at + i)) < 0) return ERROR_FATAL;
            for (int64_t outer = first_table; outer < tables_end; outer++) {
                int64_t table = batch * a->outer + outer;
                const char *from = a->table + table * a->rows * a->row_bytes;
                char *to = a->output + (table * a->count + at) * bytes;
                if (bytes == 1) copy_rows(to, from, offsets, count, 1);
                else if (bytes == 2) copy_rows(to, from, offsets, count, 2);
                else if (bytes == 4) copy_rows(to, from, offsets, count, 4);
                else if (bytes == 8) copy_rows(to, from, offsets, count, 8);
                else copy_rows(to, from, offsets, count, bytes);
            }
        }
    }
    return 0;
}

// Writes what of the update falls in the tile, given the offsets of the dimensions before `dim`.
static void write_box(const struct update *a, int64_t dim, int64_t to, int64_t from) {
    int64_t size = a->dims[dim].size, length = a->dims[dim].length, bytes = a->element_bytes;
    int64_t start = index_at(a->start, a->index_bytes, dim);
    int64_t corner = MIN(MAX(start, 0), a->dims[dim].latest) - a->dims[dim].origin;
    int64_t low = MAX(corner, 0), count = MIN(corner + length, size) - low;
    to = to * size + low, from = from * length + low - corner;
    if (dim + 1 < a->rank)
        for (int64_t at = 0; at < count; at++) write_box(a, dim + 1, to + at, from + at);
    else if (count > 0)
        memcpy(a->output + to * bytes, a->update + from * bytes, count * bytes);
}

uint32_t update_slice_portable(const struct update *a, uint32_t part, uint32_t parts) {
    if (part) return 0;
    int64_t bytes = a->element_bytes;
    for (int64_t dim = 0; dim < a->rank; dim++) bytes *= a->dims[dim].size;
    if (a->output != a->input) memcpy(a->output, a->input, bytes);
    write_box(a, 0, 0, 0);
    return 0;
}
