// Products with the rows of a matrix that lies as a model stores it, packed or not.
// `convolution/dot.py` is the twin.
#include "conv_results.h"
#include "scratch.h"

#define ROWS 4 // Of the matrix, in a tile.
#define MOST_INPUTS 4

struct dot {
    struct image input, output, matrix;
    const uint8_t *table; // A scaling table, or each channel's bias, scale and zero point.
    int64_t table_rows, bits, rounding, input_zero, output_zero;
    double low, high;
    const uint16_t *scales; // Halves, for each block of each row.
    int64_t blocks;         // Or 0.
    struct load next;
};

// One group's rows of the matrix times some of the input, over the vectors from `first` to `end`.
struct tile {
    const uint8_t *rows, *x;
    const float *scales; // One for each word of each row.
    int64_t count, row_pitch, scale_pitch, x_pitch, first, end;
    words *sums; // For each row of the input.
    struct streams next; // Each step moves on by its `bytes`.
};

typedef void tile_function(struct tile *, int inputs);

struct tiles {
    int64_t vector_bytes, inputs;
    tile_function *of_integers[4], *of_reals[4], *of_blocks[3]; // For 2, 4, 8 and 16 bits.
};

#define SET(name) name##_portable
#define TARGET
#define VECTOR_BYTES 16
#define INPUTS 2
#define ADD_PAIRS(sum, a, b) sum = add_pairs(sum, a, b)
#define ADD_REALS(sum, a, b) sum = add_floats(sum, a, b)
#define FOLD(a, b, is_real) \
    SET(add)((INTS){a[0], a[2], b[0], b[2]}, (INTS){a[1], a[3], b[1], b[3]}, is_real)
#include "dot_tiles.h"

#if defined(__x86_64__)
#define SET(name) name##_avx2
#define TARGET AVX2
#define VECTOR_BYTES 32
#define INPUTS 2
#define ADD_PAIRS(sum, a, b) sum = add_pairs_avx2(sum, a, b)
#define ADD_REALS(sum, a, b) sum = add_floats_avx2(sum, a, b)
#define FOLD(a, b, is_real)                                                       \
    (INTS) _mm256_permute4x64_epi64(is_real ? (__m256i)_mm256_hadd_ps((__m256)a, (__m256)b) \
                                            : _mm256_hadd_epi32((__m256i)a, (__m256i)b), 0xD8)
#include "dot_tiles.h"

AVX512 INLINE __m512i every_other(ints16 a, ints16 b, int first) {
    ints16 order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + first), (__m512i)b);
}

#define FOLD_AVX512(a, b, is_real) \
    SET(add)((INTS)every_other(a, b, 0), (INTS)every_other(a, b, 1), is_real)

#define SET(name) name##_avx512
#define TARGET AVX512
#define VECTOR_BYTES 64
#define INPUTS 4
#define ADD_PAIRS(sum, a, b) sum = add_pairs_avx512(sum, a, b)
#define ADD_REALS(sum, a, b) sum = add_floats_avx512(sum, a, b)
#define FOLD FOLD_AVX512
#include "dot_tiles.h"

#define SET(name) name##_vnni
#define TARGET AVX512
#define VECTOR_BYTES 64
#define INPUTS 4
#define ADD_PAIRS(sum, a, b) sum = add_pairs_vnni(sum, a, b)
#define ADD_REALS(sum, a, b) sum = add_floats_avx512(sum, a, b)
#define FOLD FOLD_AVX512
#include "dot_tiles.h"
#endif

struct plan {
    const struct tiles *tiles;
    tile_function *multiply;
    int64_t planes, steps, pitch; // A row takes `steps` vectors, and a staged one `pitch` bytes.
    int64_t halves;   // 2 if the input is staged as high and low bytes, so that sums fit 32 bits.
    int64_t run;      // The steps whose sums are sure to fit.
    uint8_t *staged, *spare, *rows;
    float *scales;
    union input_sum {
        float real;
        int64_t whole;
    } *input_sums;
    struct streams next;
};

#define DEAL(type, planes)                                                          \
    for (int64_t at = 0, words = p->tiles->vector_bytes / sizeof(type);             \
         at < p->pitch / (int64_t)sizeof(type); at += words * planes)               \
        for (int64_t word = 0; word < words; word++)                                \
            _Pragma("GCC unroll 16") for (int plane = 0; plane < planes; plane++)   \
                ((type *)to)[at + plane * words + word] =                           \
                    ((const type *)from)[at + word * planes + plane]

// Puts a row of the input into the order of the planes.
INLINE void deal(const struct plan *p, void *restrict to, const void *restrict from, int is_real) {
    if (p->planes == 1) memcpy(to, from, p->pitch);
    else if (!is_real && p->planes == 4) DEAL(int16_t, 4);
    else if (!is_real) DEAL(int16_t, 8);
    else if (p->planes == 4) DEAL(float, 4);
    else if (p->planes == 8) DEAL(float, 8);
    else DEAL(float, 16);
}

// Widens one row to floats or to centred shorts, with zeros after it up to `bytes`.
INLINE void load_row(const struct image *image, int64_t batch, int64_t y, int64_t x, uint8_t *to,
                     int64_t bytes, int16_t zero, int type, enum set set) {
    int64_t size = is_float(type) ? 4 : 2, depth = image->channels;
    struct row row = row_of(image, batch, y, 0);
    for (int64_t c = 0; c < depth; c += LANES, row.blocks++) {
        row.lanes = MIN(depth - c, LANES);
        if (is_float(type)) load_floats(&row, x, (float *)to + c, type, set);
        else load_shorts(&row, x, (int16_t *)to + c, zero, type, set);
    }
    memset(to + depth * size, 0, bytes - depth * size);
}

// The sum of the row in `spare`, or of its magnitudes.
INLINE int64_t sum_of_shorts(const struct plan *p, int of_magnitudes) {
    const int16_t *values = (const int16_t *)p->spare;
    int64_t total = 0;
    for (int64_t first = 0, count = p->pitch / 2; first < count; first += INT16_MAX) {
        int32_t some = 0;
        for (int64_t c = first; c < MIN(first + INT16_MAX, count); c++)
            some += of_magnitudes ? abs(values[c]) : values[c];
        total += some;
    }
    return total;
}

// Chooses how to keep sums within 32 bits. A softmax's results are too small to overflow them.
INLINE void size_runs(const struct dot *d, struct plan *p, int64_t batch, int64_t y, int type,
                      enum set set) {
    int is_small = d->bits == 16;
    for (int64_t x = 0; !is_float(type) && is_small && x < d->input.width; x++) {
        load_row(&d->input, batch, y, x, p->spare, p->pitch, d->input_zero, type, set);
        is_small = sum_of_shorts(p, 1) <= UINT16_MAX;
    }
    int64_t terms = d->bits == 16 ? 256 : 1 << (16 - d->bits);
    p->halves = !is_float(type) && d->bits == 16 && !is_small ? 2 : 1;
    p->run = is_float(type) || is_small ? p->steps : terms * d->bits / (8 * p->tiles->vector_bytes);
}

INLINE void stage(const struct dot *d, const struct plan *p, int64_t batch, int64_t y, int type,
                  enum set set) {
    for (int64_t x = 0; x < d->input.width; x++) {
        uint8_t *to = p->staged + x * p->halves * p->pitch;
        load_row(&d->input, batch, y, x, p->spare, p->pitch, d->input_zero, type, set);
        if (is_float(type)) {
            float sums[LANES] = {0}, total = 0;
            for (int64_t c = 0; c < p->pitch / 4 / LANES * LANES; c += LANES)
                EACH_LANE sums[lane] += ((float *)p->spare)[c + lane];
            for (int64_t c = p->pitch / 4 / LANES * LANES; c < p->pitch / 4; c++)
                total += ((float *)p->spare)[c];
            EACH_LANE total += sums[lane];
            p->input_sums[x].real = total;
        }
        if (!is_float(type) && d->bits < 16) p->input_sums[x].whole = sum_of_shorts(p, 0);
        if (p->halves == 1) {
            deal(p, to, p->spare, is_float(type));
            continue;
        }
        int16_t *restrict low = (int16_t *)to, *restrict high = (int16_t *)(to + p->pitch);
        const int16_t *restrict whole = (const int16_t *)p->spare;
        for (int64_t c = 0; c < p->pitch / 2; c++)
            low[c] = (int8_t)whole[c], high[c] = (whole[c] - low[c]) >> 8;
    }
}

// Returns where a group's rows lie with whole vectors to read, and sets their distance.
INLINE const uint8_t *group_rows(const struct dot *d, const struct plan *p, int64_t batch, int64_t y,
                                 int64_t first, int64_t count, int64_t *pitch, enum set set) {
    const struct image *m = &d->matrix;
    batch %= m->batches, y %= m->height;
    if (m->type == FLOAT16) {
        for (int64_t n = 0; n < count; n++)
            load_row(m, batch, y, first + n, p->rows + n * p->pitch, p->pitch, 0, FLOAT16, set);
        return *pitch = p->pitch, p->rows;
    }
    struct row row = row_of(m, batch, y, 0);
    const uint8_t *rows = pixel_at(&row, first);
    *pitch = m->pixel_bytes;
    // A row may run on into the next, as the input has zeros there, but not out of the matrix.
    if (row.end - rows >= (count - 1) * *pitch + p->steps * p->tiles->vector_bytes) return rows;
    return memcpy(p->rows, rows, count * *pitch);
}

// Gives each word of some rows the scale of its block.
INLINE void spread_scales(const struct dot *d, const struct plan *p, int64_t first, int64_t count) {
    int64_t words = p->steps * p->tiles->vector_bytes / 4;
    int64_t each = d->input.channels / d->blocks / p->planes;
    for (int64_t n = 0; n < count; n++) {
        const uint16_t *restrict halves = d->scales + (first + n) * d->blocks;
        float *restrict to = p->scales + n * words;
        if (each == 4)
            for (int64_t b = 0; b < d->blocks; b++)
                to[4 * b] = to[4 * b + 1] = to[4 * b + 2] = to[4 * b + 3] = widen_half(halves[b]);
        else
            for (int64_t b = 0; b < d->blocks; b++)
                for (int64_t at = 0; at < each; at++) to[each * b + at] = widen_half(halves[b]);
        memset(to + each * d->blocks, 0, (words - each * d->blocks) * 4);
    }
}

INLINE void finish(const struct dot *d, const struct plan *p, const struct row *results, int64_t x,
                   int64_t group, const int64_t *totals, words *sums, int type, enum set set) {
    if (!is_float(type)) {
        struct convolution c = {.table = d->table, .table_rows = d->table_rows,
                                .rounding = d->rounding, .output_zero = d->output_zero,
                                .low = d->low, .high = d->high};
        scale_shorts(&c, scaling_of(&c, group), totals, sums->ints);
        return store_ints(results, x, sums->ints, type, set);
    }
    words rows[3];
    EACH_LANE rows[1].floats[lane] = 1, rows[2].floats[lane] = 0;
    for (int n = 0; n < d->table_rows; n++)
        load_some(&rows[n], d->table + 4 * (n * d->output.channels + group * LANES), results->lanes,
                  4, set);
    float low = d->low, high = d->high, input_sum = p->input_sums[x].real;
    EACH_LANE {
        float sum = sums->floats[lane] - rows[2].floats[lane] * input_sum;
        sums->floats[lane] = clamp_float(sum * rows[1].floats[lane] + rows[0].floats[lane], low, high);
    }
    store_floats(results, x, sums->floats, type, set);
}

INLINE void make_group(const struct dot *d, struct plan *p, int64_t batch, int64_t y,
                       int64_t group, int type, enum set set) {
    struct row results = row_of(&d->output, batch, y, group);
    int64_t count = results.lanes, pitch, staged = d->input.width * p->halves;
    const uint8_t *rows = group_rows(d, p, batch, y, group * LANES, count, &pitch, set);
    if (d->blocks) spread_scales(d, p, group * LANES, count);
    int inputs = staged == 1 ? 1 : p->tiles->inputs;
    words sums[MOST_INPUTS] = {0};
    struct tile t = {rows, .scales = p->scales, count, pitch, p->steps * p->tiles->vector_bytes / 4,
                     p->pitch, .sums = sums, p->next};
    for (int64_t at = 0; at < staged; at += inputs) {
        int64_t totals[MOST_INPUTS][LANES];
        t.x = p->staged + at * p->pitch;
        for (t.first = 0; t.first < p->steps; t.first = t.end) {
            t.end = MIN(t.first + p->run, p->steps);
            p->multiply(&t, inputs);
            for (int i = 0; !is_float(type) && i < inputs; i++) {
                if (t.first) EACH_LANE totals[i][lane] += sums[i].ints[lane];
                else EACH_LANE totals[i][lane] = sums[i].ints[lane];
            }
        }
        for (int i = 0; i < MIN(inputs, staged - at); i += p->halves) {
            if (!is_float(type) && d->bits < 16)
                EACH_LANE totals[i][lane] -= p->input_sums[at + i].whole * (1 << (d->bits - 1));
            if (p->halves == 2) EACH_LANE totals[i][lane] += 256 * totals[i + 1][lane];
            finish(d, p, &results, (at + i) / p->halves, group, totals[i], &sums[i], type, set);
        }
    }
    p->next = t.next;
}

INLINE uint32_t dot(const struct dot *d, uint32_t part, uint32_t parts, const struct tiles *tiles,
                    int type, enum set set) {
    int is_real = is_float(type), kind = __builtin_ctzll(d->bits) - 1;
    int64_t bits = is_real && d->bits == 16 ? 32 : d->bits, vector = tiles->vector_bytes;
    struct plan p = {
        tiles,
        (d->blocks ? tiles->of_blocks : is_real ? tiles->of_reals : tiles->of_integers)[kind],
        .planes = (is_real ? 32 : 16) / bits,
        .steps = (d->input.channels * bits + 8 * vector - 1) / (8 * vector),
    };
    p.pitch = p.steps * p.planes * vector;
    int64_t staged = round_up(d->input.width * (bits == 16 ? 2 : 1), MOST_INPUTS) * p.pitch;
    int64_t slack = 2 * sizeof(words), rows = round_up(LANES * p.steps * vector, 64) + slack;
    if (!(p.staged = scratch(staged + p.pitch + slack + 2 * rows + 8 * d->input.width)))
        return OUT_OF_MEMORY;
    p.spare = p.staged + staged;
    p.rows = p.spare + p.pitch + slack;
    p.scales = (float *)(p.rows + rows);
    p.input_sums = (union input_sum *)(p.rows + 2 * rows);
    int64_t groups = groups_of(&d->output), height = d->output.height, last = -1;
    int64_t items = d->output.batches * height * groups;
    p.next = streams_of(d->next, part, parts);
    int64_t each_item = p.next.bytes / MAX(items / parts, 1);
    if (!each_item) p.next.at = p.staged; // Where nothing is mapped, a prefetch is slow.
    EACH_OF_SHARE(item, items) {
        int64_t matrix = item / groups;
        if (matrix != last) {
            size_runs(d, &p, matrix / height, matrix % height, type, set);
            int64_t inputs = d->input.width * p.halves;
            if (inputs > 1)
                memset(p.staged + inputs * p.pitch, 0, (-inputs & (MOST_INPUTS - 1)) * p.pitch);
            stage(d, &p, matrix / height, matrix % height, type, set);
            int64_t steps = LANES / ROWS * p.steps * ((inputs + tiles->inputs - 1) / tiles->inputs);
            p.next.bytes = MIN((each_item + steps - 1) / steps, 64);
        }
        make_group(d, &p, matrix / height, matrix % height, item % groups, type, set);
        last = matrix;
    }
    return 0;
}

#define DOT_FOR(name, type, suffix, target, set, tiles)                                     \
    target uint32_t name##_##suffix(const void *arguments, uint32_t part, uint32_t parts) { \
        return dot(arguments, part, parts, &tiles, type, set);                              \
    }
#define FLATTEN __attribute__((flatten))
#define DOT(name, type)                                                          \
    DOT_FOR(name, type, portable, , SET_PORTABLE, tiles_portable)                \
    ON_X86(DOT_FOR(name, type, avx2, AVX2 FLATTEN, SET_AVX2, tiles_avx2))        \
    ON_X86(DOT_FOR(name, type, avx512, AVX512 FLATTEN, SET_AVX512, tiles_avx512)) \
    ON_X86(DOT_FOR(name, type, avx512vnni, AVX512 FLATTEN, SET_VNNI, tiles_vnni))

DOT(dot_quint8, UINT8)
DOT(dot_qint16, INT16)
DOT(dot_float16, FLOAT16)
