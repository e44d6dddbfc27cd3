// Sums, maxima and minima over boxes of an image. `reduce.py` has the twin.
#include "pixels.h"
#include "requantize.h"

enum combine { SUM, MAXIMUM, MINIMUM };
enum finish { KEEP, DIVIDE, AVERAGE, SCALE };

struct reduce {
    struct image input, output;
    int64_t rows, columns; // Of a box. It has one or all of the batches, and of the channels.
    int64_t combine, finish, cells, zero, mantissa, exponent, output_zero;
    double low, high;
};

union lanes {
    int32_t ints[LANES];
    float floats[LANES];
};

#define COMBINED(how, a, b) (how == SUM ? (a) + (b) : how == MAXIMUM ? MAX(a, b) : MIN(a, b))

INLINE void clear(union lanes *total, int how, int type) {
    if (is_float(type))
        EACH_LANE total->floats[lane] = how == SUM ? 0 : how == MAXIMUM ? -INFINITY : INFINITY;
    else
        EACH_LANE total->ints[lane] = how == SUM ? 0 : how == MAXIMUM ? INT32_MIN : INT32_MAX;
}

INLINE void take_in(union lanes *total, const struct row *row, int64_t x, int how, int type,
                    enum set set) {
    union lanes cell;
    if (is_float(type)) {
        load_floats(row, x, cell.floats, type, set);
        EACH_LANE total->floats[lane] = COMBINED(how, cell.floats[lane], total->floats[lane]);
    } else {
        load_ints(row, x, cell.ints, type, set);
        EACH_LANE total->ints[lane] = COMBINED(how, cell.ints[lane], total->ints[lane]);
    }
}

#if defined(__x86_64__)
// Adds up a pixel's groups of bytes, in the first lanes.
AVX2 static inline void add_bytes_avx2(union lanes *total, const struct row *row, int64_t x,
                                       int64_t groups) {
    __m256i sums = _mm256_loadu_si256((const __m256i *)total), none = {0};
    for (struct row group = *row; groups > 0; groups--, group.blocks++) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)pixel_at(&group, x));
        sums = _mm256_add_epi32(sums, _mm256_sad_epu8(bytes, none));
    }
    _mm256_storeu_si256((__m256i *)total, sums);
}
#endif

// The input's pixels that one result reads.
struct box {
    int64_t batch, y, x, batches, rows, columns;
};

INLINE union lanes combine_box(const struct image *input, struct box box, int64_t first_group,
                               int64_t groups, int how, int type, enum set set) {
    union lanes total;
    clear(&total, how, type);
    if (!groups) return total;
    for (int64_t batch = box.batch; batch < box.batch + box.batches; batch++)
        for (int64_t y = box.y; y < box.y + box.rows; y++) {
            struct row row = row_of(input, batch, y, first_group);
            for (int64_t x = box.x; x < box.x + box.columns; x++) {
#if defined(__x86_64__)
                // Several groups are taken only where all lanes will be combined.
                if (groups > 1 && how == SUM && type == UINT8 && set != SET_PORTABLE) {
                    add_bytes_avx2(&total, &row, x, groups);
                    continue;
                }
#endif
                struct row group = row;
                for (int64_t left = groups; left > 0; left--, group.blocks++)
                    take_in(&total, &group, x, how, type, set);
            }
        }
    return total;
}

// Combines all channels into the first lane.
INLINE union lanes combine_channels(const struct image *input, struct box box, int how, int type,
                                    enum set set) {
    int64_t whole = input->channels / LANES;
    int rest = input->channels % LANES;
    union lanes total = combine_box(input, box, 0, whole, how, type, set);
    union lanes last = rest ? combine_box(input, box, whole, 1, how, type, set) : total;
    if (is_float(type)) {
        float *each = total.floats;
        for (int at = 0; at < rest; at++) each[at] = COMBINED(how, last.floats[at], each[at]);
#pragma GCC unroll 5
        for (int half = LANES / 2; half; half /= 2)
            for (int at = 0; at < half; at++) each[at] = COMBINED(how, each[at + half], each[at]);
    } else {
        int32_t all = how == SUM ? 0 : total.ints[0];
        EACH_LANE all = COMBINED(how, total.ints[lane], all);
        for (int at = 0; at < rest; at++) all = COMBINED(how, last.ints[at], all);
        total.ints[0] = all;
    }
    return total;
}

INLINE void store_word(const struct row *row, int64_t x, uint16_t word) {
    int odd = !row->is_flat && x & 1;
    memcpy(pixel_at(row, x - odd) + odd * sizeof word, &word, sizeof word);
}

// Turns totals into stored values. Only the channels that exist are worth the work.
static __attribute__((noinline)) void finish(const struct reduce *a, union lanes *total,
                                             const struct row *results, int64_t x) {
    int count = MIN(a->output.channels, LANES), type = a->output.type;
    if (is_float(type)) {
        float cells = a->finish == DIVIDE ? a->cells : 1, low = a->low, high = a->high;
        for (int at = 0; at < count; at++)
            total->floats[at] = clamp_float(total->floats[at] / cells, low, high);
        if (type == FLOAT16 && count == 1)
            return store_word(results, x, round_to_half(total->floats[0]));
        return store_floats(results, x, total->floats, type, SET_PORTABLE);
    }
    int32_t offset = a->zero * a->cells;
    int64_t zero = a->finish == SCALE ? a->output_zero : a->zero, low = a->low, high = a->high;
    for (int at = 0; at < count; at++) {
        int32_t value = total->ints[at] - offset;
        if (a->finish == SCALE) value = scale_double(value, a->mantissa, a->exponent);
        if (a->finish == AVERAGE) value = rounded_quotient(value, a->cells, 1.0 / a->cells);
        total->ints[at] = MIN(MAX(value + zero, low), high);
    }
    if (type == UINT8 && count == 1)
        *pixel_at(results, x) = total->ints[0];
    else
        store_ints(results, x, total->ints, type, SET_PORTABLE);
}

INLINE void reduce_rows(const struct reduce *a, uint32_t part, uint32_t parts, int how, int type,
                        enum set set) {
    const struct image *in = &a->input, *out = &a->output;
    int64_t groups = groups_of(out), pieces = (out->width + PIECE - 1) / PIECE;
    int64_t count = out->batches * out->height * pieces * groups;
    struct box box = {.batches = in->batches / out->batches};
    EACH_OF_SHARE(at, count) {
        int64_t group = at % groups, first = at / groups % pieces * PIECE;
        int64_t line = at / groups / pieces, y = line % out->height, batch = line / out->height;
        struct row results = row_of(out, batch, y, group);
        box.batch = batch * box.batches;
        box.y = y * a->rows;
        box.rows = MIN(a->rows, in->height - box.y);
        for (int64_t x = first; x < MIN(first + PIECE, out->width); x++) {
            box.x = x * a->columns;
            box.columns = MIN(a->columns, in->width - box.x);
            union lanes total = out->channels < in->channels
                                    ? combine_channels(in, box, how, type, set)
                                    : combine_box(in, box, group, 1, how, type, set);
            finish(a, &total, &results, x);
        }
    }
}

#define REDUCE(name, type)                                                                  \
    INLINE void name(const struct reduce *a, uint32_t part, uint32_t parts, enum set set) { \
        if (a->combine == SUM) reduce_rows(a, part, parts, SUM, type, set);                 \
        if (a->combine == MAXIMUM) reduce_rows(a, part, parts, MAXIMUM, type, set);         \
        if (a->combine == MINIMUM) reduce_rows(a, part, parts, MINIMUM, type, set);         \
    }                                                                                       \
    PIXEL_KERNEL(name)

REDUCE(reduce_quint8, UINT8)
REDUCE(reduce_qint16, INT16)
REDUCE(reduce_int32, INT32)
REDUCE(reduce_float16, FLOAT16)
REDUCE(reduce_float32, FLOAT32)
