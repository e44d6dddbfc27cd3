// Softmax, norms and arg max along the channels. `reductions/` has the twins.
// Each row is widened into a buffer, so that the arithmetic knows no layout.
#include "pixels.h"
#include "requantize.h"

#define LONGEST_ROW (1 << 16)

typedef int32_t __attribute__((may_alias)) any_bits; // An integer, or a float taken for one.

union buffer {
    int32_t ints[LONGEST_ROW];
    float floats[LONGEST_ROW];
};

struct softmax {
    struct image input, output;
    const void *table;
    int64_t is_log;
};

struct norm {
    struct image input, output;
    const float *affine; // Gamma for each channel, then beta.
    double epsilon;
    double setting; // Whether rows are centred, or the channels of a group.
    double ceiling; // Of a variance whose squares are stored as fp16, or else 0.
};

struct search {
    struct image input, output;
    int64_t is_min;
};

// Some neighbouring rows. Each step takes them all, so that one's latencies hide behind the others'.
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

INLINE void next_group(struct row *row, int64_t channels_left) {
    row->blocks++;
    if (row->is_flat) row->lanes = MIN(channels_left, LANES);
}

INLINE void load_rows(const struct rows *rows, struct row row, int type, enum set set) {
    for (int64_t c = 0; c < rows->depth; c += LANES, next_group(&row, rows->depth - c)) EACH_ROW {
        if (is_float(type)) load_floats(&row, rows->x + n, FLOATS + c, type, set);
        else load_ints(&row, rows->x + n, INTS + c, type, set);
    }
}

INLINE void store_rows(const struct rows *rows, int type, enum set set) {
    struct row row = rows->results;
    for (int64_t c = 0; c < rows->depth; c += LANES, next_group(&row, rows->depth - c)) EACH_ROW {
        if (is_float(type)) store_floats(&row, rows->x + n, FLOATS + c, type, set);
        else store_ints(&row, rows->x + n, INTS + c, type, set);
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

INLINE int bit_length(uint64_t value) { return 64 - __builtin_clzll(value | 1); }

INLINE int64_t normalized(int64_t value, int bits) {
    int excess = bit_length(value) - bits;
    return excess > 0 ? value >> excess : value << -excess;
}

INLINE int64_t high_product(int64_t a, int64_t b) { return (a * b + (1 << 30)) >> 31; }

INLINE uint32_t reciprocal(int64_t value) {
    int64_t half = (value + (1ll << 31)) >> 1;
    int64_t guess = 1515870810 + high_product(half, -1010580540); // 48/17 and -32/17, in Q29.
    for (int step = 0; step < 3; step++)
        guess += 4 * high_product(guess, (1 << 29) - high_product(half, guess));
    return MIN(2 * guess, INT32_MAX);
}

#if defined(__x86_64__)
// Defines `look_up_SET` and `high_products_SET`, for which compilers find poor instructions.
#define SOFTMAX_STEPS(set, target, vector, mm, gather)                                             \
    target static inline void look_up_##set(int32_t *to, const int32_t *table, const int32_t *at) { \
        UNROLLED for (size_t v = 0; v < LANES * 4 / sizeof(vector); v++) {                         \
            vector places = ((const vector *)at)[v];                                               \
            ((vector *)to)[v] = gather;                                                            \
        }                                                                                          \
    }                                                                                              \
    target static inline void high_products_##set(int32_t *values, uint32_t by, uint64_t nudge) {  \
        vector factor = mm##_set1_epi32(by), add = (vector){0} + (long long)nudge;                 \
        UNROLLED for (size_t v = 0; v < LANES * 4 / sizeof(vector); v++) {                         \
            vector *at = (vector *)values + v, odd = mm##_shuffle_epi32(*at, 0xF5);                \
            *at = high_words_##set(mm##_mul_epu32(*at, factor) + add,                              \
                                   mm##_mul_epu32(odd, factor) + add);                             \
        }                                                                                          \
    }

SOFTMAX_STEPS(avx2, AVX2, __m256i, _mm256, _mm256_i32gather_epi32(table, places, 4))
SOFTMAX_STEPS(avx512, AVX512, __m512i, _mm512, _mm512_i32gather_epi32(places, table, 4))
#endif

// Both take one group of lanes.
INLINE void look_up(int32_t *to, const int32_t *table, const int32_t *at, enum set set) {
    ON_X86(if (set >= SET_AVX512) return look_up_avx512(to, table, at);)
    ON_X86(if (set == SET_AVX2) return look_up_avx2(to, table, at);)
    EACH_LANE to[lane] = table[at[lane]];
}

INLINE void high_products(int32_t *values, uint32_t by, uint64_t nudge, enum set set) {
    ON_X86(if (set >= SET_AVX512) return high_products_avx512(values, by, nudge);)
    ON_X86(if (set == SET_AVX2) return high_products_avx2(values, by, nudge);)
    EACH_LANE values[lane] = ((uint64_t)(uint32_t)values[lane] * by + nudge) >> 32;
}

INLINE void byte_softmax(const struct softmax *a, const struct rows *rows, enum set set) {
    int32_t peaks[PIECE], bits = a->output.type == UINT8 ? 8 : 16, shifts[PIECE];
    int32_t lowest = bits == 8 ? 0 : INT16_MIN;
    uint32_t inverses[PIECE], most = (1 << bits) - 1;
    int64_t totals[PIECE] = {0};
    EACH_ROW peaks[n] = highest(INTS, fill_lanes(INTS, rows->depth, 0));
    EACH_ROW {
        uint32_t sums[LANES] = {0};
        EACH_GROUP {
            int32_t *values = INTS + c, used = rows->depth - c, peak = peaks[n];
            EACH_LANE values[lane] = peak - values[lane];
            look_up(values, a->table, values, set);
            EACH_LANE sums[lane] += ((uint32_t)values[lane] + (1 << 11)) >> 12 & -(lane < used);
        }
        EACH_LANE totals[n] += sums[lane];
    }
    EACH_ROW {
        shifts[n] = MAX(MIN(bit_length(totals[n]) + 11 - bits, 32), 1);
        inverses[n] = reciprocal(normalized(totals[n], 32) - (1ll << 31));
    }
    EACH_ROW EACH_GROUP {
        int32_t *values = INTS + c, shift = shifts[n];
        uint64_t both_halves = (1 << 30) + (1ull << (shift + 30)); // Of LiteRT's two roundings.
        high_products(values, inverses[n], both_halves, set);
        EACH_LANE values[lane] = MIN((uint32_t)values[lane] >> (shift - 1), most) + lowest;
    }
}

INLINE int32_t table_position(int32_t value) {
    return MIN(MAX(value, INT16_MIN), INT16_MAX) + 32768;
}

INLINE int32_t between(int32_t base, int32_t next, int32_t position) {
    return base + (((next - base) * (position & 127) + 64) >> 7);
}

INLINE void short_softmax(const struct softmax *a, const struct rows *rows, enum set set) {
    const int32_t *table = a->table, mantissa = table[0], exponent = table[1];
    uint32_t left = MAX(exponent, 0) & 31, right = -MIN(exponent, 0) & 31;
    EACH_ROW {
        int32_t peak = highest(INTS, fill_lanes(INTS, rows->depth, INT16_MIN));
        uint32_t sums[LANES] = {0}, total = 0;
        EACH_GROUP {
            int32_t *values = INTS + c, used = rows->depth - c;
            int32_t at[LANES] ALIGNED, bases[LANES] ALIGNED, nexts[LANES] ALIGNED;
            if (left) EACH_LANE values[lane] = scale_double(values[lane] - peak, mantissa, exponent);
            else { // The same, of a distance.
                EACH_LANE values[lane] = 2 * (peak - values[lane]);
                high_products(values, mantissa, INT32_MAX, set);
                EACH_LANE values[lane] = -((values[lane] + (1u << right >> 1)) >> right);
            }
            EACH_LANE values[lane] = table_position(values[lane] + INT16_MAX);
            EACH_LANE at[lane] = values[lane] >> 7;
            look_up(bases, table + 2, at, set), look_up(nexts, table + 3, at, set);
            EACH_LANE values[lane] = between(bases[lane], nexts[lane], values[lane]);
            EACH_LANE sums[lane] += values[lane] & -(lane < used);
        }
        EACH_LANE total += sums[lane];
        int32_t at = table_position(((normalized(total, 31) + (1 << 13)) >> 14) - (3 << 15));
        uint32_t inverse = between(table[515 + (at >> 7)], table[516 + (at >> 7)], at);
        uint32_t shift = bit_length(total) - 1, half = 1u << shift >> 1;
        int32_t *values = INTS;
        EACH_GROUP EACH_LANE
            values[c + lane] = MIN((values[c + lane] * inverse + half) >> shift, INT16_MAX);
    }
}

INLINE float sum_of_lanes(const float *lanes) {
    typedef float __attribute__((vector_size(32), aligned(4), may_alias)) eight;
    const eight *eights = (const eight *)lanes;
    eight s = (eights[0] + eights[2]) + (eights[1] + eights[3]);
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

INLINE float multiply_add(float a, float b, float c, enum set set) {
    return set == SET_PORTABLE ? a * b + c : __builtin_fmaf(a, b, c);
}

// Within 3e-7 of exp, in a form that vectorizes. It is 0 where exp is not a normal number.
INLINE float exponential(float x, int may_be_nan, enum set set) {
    // Integers make the choices here: GCC will not vectorize one between floats that may trap.
    union float_bits given = {x}, limit = {88.0f};
    int32_t size = given.bits & INT32_MAX, most = limit.bits;
    limit.bits = MIN(size, most) | (given.bits & 0x80000000);
    float held = limit.real;
    union float_bits rounded = {multiply_add(held, 1.44269504f, 0x1.8p23f, set)};
    union float_bits power = {.bits = (rounded.bits + 127) << 23};
    float twos = rounded.real - 0x1.8p23f, series = 1 / 720.0f;
    float r = multiply_add(twos, 2.12194440e-4f, multiply_add(twos, -0.693359375f, held, set), set);
    const float terms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    UNROLLED for (int at = 0; at < 6; at++) series = multiply_add(series, r, terms[at], set);
    union float_bits result = {power.real * series};
    if (may_be_nan) result.bits |= -is_nan(given.bits);
    return result.real;
}

INLINE void float_softmax(const struct softmax *a, const struct rows *rows, int is_log, int type,
                          enum set set) {
    float beta = *(const float *)a->table, peaks[PIECE], totals[PIECE];
    EACH_ROW {
        any_bits *bits = INTS;
        int32_t top = INT32_MIN;
        int64_t padded = fill_lanes(bits, rows->depth, bits[0]);
        for (int64_t c = 0; c < padded / LANES * LANES; c++) top = MAX(top, ordered(bits[c]));
        peaks[n] = (union float_bits){.bits = ordered(top)}.real;
    }
    EACH_ROW {
        float *values = FLOATS, peak = peaks[n], sums[LANES] = {0};
        EACH_GROUP {
            int32_t used = rows->depth - c;
            EACH_LANE {
                float below = (values[c + lane] - peak) * beta;
                union float_bits term = {exponential(below, type == FLOAT32, set)};
                term.bits &= -(lane < used);
                sums[lane] += term.real;
                values[c + lane] = is_log ? below : term.real;
            }
        }
        totals[n] = sum_of_lanes(sums);
    }
    EACH_ROW {
        float factor = is_log ? 1 : 1 / totals[n], offset = is_log ? logf(totals[n]) : 0;
        float *values = FLOATS;
        EACH_GROUP EACH_LANE values[c + lane] = values[c + lane] * factor - offset;
    }
}

INLINE void softmax(const void *arguments, const struct rows *rows, int type, enum set set) {
    const struct softmax *a = arguments;
    if (type == UINT8) byte_softmax(a, rows, set);
    if (type == INT16) short_softmax(a, rows, set);
    if (is_float(type) && a->is_log) float_softmax(a, rows, 1, type, set);
    if (is_float(type) && !a->is_log) float_softmax(a, rows, 0, type, set);
    if (type == UINT8 && a->output.type != UINT8) store_rows(rows, INT16, set);
    else store_rows(rows, type, set);
}

enum term { VALUES, SQUARES, STORED_SQUARES };

INLINE float term_of(float value, enum term term) {
    if (term != STORED_SQUARES) return term == SQUARES ? value * value : value;
    float square = (value * value + 0.5f) - 0.5f; // A multiple of fp16's smallest step.
    return square < LARGEST_HALF ? square : LARGEST_HALF;
}

// The sum of a row's terms, about `mean`.
INLINE float centred_sum(float *values, int64_t depth, float mean, enum term term) {
    float sums[LANES] = {0};
    for (int64_t c = depth; c % LANES; c++) values[c] = mean;
    for (int64_t c = 0; c < depth; c += LANES) {
        ONE_STEP_AT_A_TIME;
        EACH_LANE sums[lane] += term_of(values[c + lane] - mean, term);
    }
    return sum_of_lanes(sums);
}

INLINE void row_norm(const void *arguments, const struct rows *rows, int type, enum set set) {
    const struct norm *a = arguments;
    int64_t depth = rows->depth;
    const float *restrict gamma = a->affine, *restrict beta = gamma + depth;
    float means[PIECE], scales[PIECE];
    EACH_ROW means[n] = a->setting ? centred_sum(FLOATS, depth, 0, VALUES) / depth : 0;
    EACH_ROW {
        float variance =
            a->ceiling ? fminf(centred_sum(FLOATS, depth, means[n], STORED_SQUARES) / depth, a->ceiling)
                       : centred_sum(FLOATS, depth, means[n], SQUARES) / depth;
        scales[n] = 1 / sqrtf(variance + (float)a->epsilon);
    }
    EACH_ROW {
        float *restrict values = FLOATS, mean = means[n], scale = scales[n];
        for (int64_t c = 0; c < depth; c++) values[c] = (values[c] - mean) * scale * gamma[c] + beta[c];
    }
    store_rows(rows, type, set);
}

// Gives each channel from `first` to `end` the mean, over its group in one image, of the values
// or, given their `means`, of their squared deviations.
INLINE void group_moments(const struct norm *a, int64_t batch, int64_t first, int64_t end,
                          const float *means, float *moments, int type, enum set set) {
    const struct image *in = &a->input;
    int64_t depth = a->setting;
    for (int64_t c = first; c < end; c += LANES) {
        float totals[LANES] = {0};
        for (int64_t y = 0; y < in->height; y++) {
            struct row row = row_of(in, batch, y, c / LANES);
            float sums[LANES] = {0}, values[LANES];
            for (int64_t x = 0; x < in->width; x++) {
                load_floats(&row, x, values, type, set);
                EACH_LANE {
                    float value = values[lane] - (means ? means[c + lane] : 0);
                    sums[lane] += means ? value * value : value;
                }
            }
            EACH_LANE totals[lane] += sums[lane];
        }
        EACH_LANE moments[c + lane] = totals[lane];
    }
    for (int64_t group = first; group < end; group += depth) {
        float total = 0;
        for (int64_t c = group; c < group + depth; c++) total += moments[c];
        total /= in->height * in->width * depth;
        for (int64_t c = group; c < group + depth; c++) moments[c] = total;
    }
}

// Threads share out bundles: the fewest channels that are whole groups and whole sets of lanes.
INLINE void group_norm(const struct norm *a, uint32_t part, uint32_t parts, int type,
                       enum set set) {
    const struct image *in = &a->input;
    float means[LONGEST_ROW] ALIGNED, variances[LONGEST_ROW] ALIGNED;
    int64_t bundle = a->setting;
    while (bundle % LANES) bundle *= 2;
    int64_t bundles = (in->channels + bundle - 1) / bundle;
    EACH_OF_SHARE(at, in->batches * bundles) {
        int64_t batch = at / bundles, first = at % bundles * bundle;
        int64_t end = MIN(first + bundle, in->channels);
        group_moments(a, batch, first, end, NULL, means, type, set);
        group_moments(a, batch, first, end, means, variances, type, set);
        for (int64_t c = first; c < end; c += LANES) {
            float scales[LANES] = {0}, offsets[LANES] = {0}, values[LANES];
            for (int64_t own = c; own < MIN(c + LANES, end); own++) {
                scales[own - c] = a->affine[own] / sqrtf(variances[own] + (float)a->epsilon);
                offsets[own - c] = a->affine[in->channels + own];
            }
            for (int64_t y = 0; y < in->height; y++) {
                struct row row = row_of(in, batch, y, c / LANES);
                struct row results = row_of(&a->output, batch, y, c / LANES);
                for (int64_t x = 0; x < in->width; x++) {
                    load_floats(&row, x, values, type, set);
                    EACH_LANE values[lane] =
                        (values[lane] - means[c + lane]) * scales[lane] + offsets[lane];
                    store_floats(&results, x, values, type, set);
                }
            }
        }
    }
}

// A byte and its place make one key, so one pass finds both.
INLINE int32_t first_highest_byte(const int32_t *values, int32_t depth, int32_t flip) {
    int32_t peak = 0, padded = (depth + LANES - 1) / LANES * LANES;
    for (int32_t c = 0; c < padded / LANES * LANES; c++) {
        int32_t key = ((values[c] ^ flip) & 255) * LONGEST_ROW + (LONGEST_ROW - 1 - c);
        peak = MAX(peak, key & -(c < depth));
    }
    return ~peak & (LONGEST_ROW - 1);
}

INLINE int32_t first_highest(any_bits *values, int64_t depth, int32_t flip, int type) {
    int32_t first = INT32_MAX;
    int32_t padded = fill_lanes(values, depth, values[0]) / LANES * LANES;
    for (int32_t c = 0; c < padded; c++) {
        int32_t key = ordered(values[c]), passed_over = ordered(0xFF800000); // Minus infinity.
        key = (key + (key == -1)) ^ flip; // Zeros of either sign are equal.
        key ^= (key ^ passed_over) & -is_nan(values[c]);
        values[c] = is_float(type) ? key : values[c] ^ flip;
    }
    int32_t peak = highest(values, padded);
    for (int32_t c = 0; c < padded; c++) {
        int32_t candidate = c | (-(values[c] != peak) & INT32_MAX);
        first = MIN(first, candidate);
    }
    return first;
}

INLINE void search(const void *arguments, const struct rows *rows, int type, enum set set) {
    const struct search *a = arguments;
    int32_t flip = -(int32_t)a->is_min;
    EACH_ROW {
        int32_t first = type == UINT8 ? first_highest_byte(INTS, rows->depth, flip)
                                      : first_highest(INTS, rows->depth, flip, type);
        uint8_t *to = pixel_at(&rows->results, rows->x + n);
        if (a->output.type == INT32) memcpy(to, &first, sizeof first);
        else memcpy(to, &(int64_t){first}, sizeof(int64_t));
    }
}

#define ROWS(function, suffix, type)                                                         \
    INLINE void function##_##suffix(const void *a, uint32_t part, uint32_t parts, enum set set) { \
        each_row(a, part, parts, function, type, set);                                       \
    }                                                                                        \
    PIXEL_KERNEL(function##_##suffix)

ROWS(softmax, quint8, UINT8)
ROWS(softmax, qint16, INT16)
ROWS(softmax, float16, FLOAT16)
ROWS(softmax, float32, FLOAT32)
ROWS(row_norm, float16, FLOAT16)
ROWS(row_norm, float32, FLOAT32)
ROWS(search, quint8, UINT8)
ROWS(search, int32, INT32)
ROWS(search, float16, FLOAT16)
ROWS(search, float32, FLOAT32)

#define GROUP_NORM(suffix, type)                                                            \
    INLINE void group_norm_##suffix(const void *a, uint32_t part, uint32_t parts, enum set set) { \
        group_norm(a, part, parts, type, set);                                              \
    }                                                                                       \
    PIXEL_KERNEL(group_norm_##suffix)

GROUP_NORM(float16, FLOAT16)
GROUP_NORM(float32, FLOAT32)
