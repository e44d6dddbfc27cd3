// Softmax, norms and arg max along the channels. `reductions/` has the twins.
// Each row is widened into a buffer, so that the arithmetic knows no layout.
#include "pixels.h"
#include "requantize.h"

#define LONGEST_ROW (1 << 16)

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

// Works on a row of `depth` in place, and stores what it makes at `x` of `results`.
typedef void row_function(const void *arguments, union buffer *, int64_t depth, struct row results,
                          int64_t x, int type, enum set);

INLINE void next_group(struct row *row, int64_t channels_left) {
    row->blocks++;
    if (row->is_flat) row->lanes = MIN(channels_left, LANES);
}

INLINE void each_row(const void *arguments, uint32_t part, uint32_t parts, row_function *compute,
                     int type, enum set set) {
    const struct image *in = arguments, *out = in + 1;
    union buffer buffer ALIGNED;
    int64_t pieces = (in->width + PIECE - 1) / PIECE, depth = in->channels;
    EACH_OF_SHARE(at, in->batches * in->height * pieces) {
        int64_t first = at % pieces * PIECE, y = at / pieces % in->height;
        int64_t batch = at / pieces / in->height;
        struct row sources = row_of(in, batch, y, 0), results = row_of(out, batch, y, 0);
        for (int64_t x = first; x < MIN(first + PIECE, in->width); x++) {
            struct row row = sources;
            for (int64_t c = 0; c < depth; c += LANES, next_group(&row, depth - c)) {
                if (is_float(type))
                    load_floats(&row, x, buffer.floats + c, type, set);
                else
                    load_ints(&row, x, buffer.ints + c, type, set);
            }
            compute(arguments, &buffer, depth, results, x, type, set);
        }
    }
}

// Fills the last group of lanes with a value, and returns the depth with them.
INLINE int64_t fill_lanes(int32_t *values, int64_t depth, int32_t value) {
    int64_t whole = (depth - 1) / LANES * LANES;
    int32_t used = depth - whole;
    if (used == LANES) return depth;
    EACH_LANE values[whole + lane] = value ^ ((values[whole + lane] ^ value) & -(lane < used));
    return whole + LANES;
}

INLINE int32_t highest(const int32_t *values, int64_t padded) {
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

INLINE void byte_softmax(const struct softmax *a, int32_t *values, int64_t depth) {
    const int32_t *table = a->table;
    int64_t padded = fill_lanes(values, depth, 0), total = 0;
    const int32_t *at_zero = table + highest(values, padded);
    for (int64_t c = 0; c < depth; c++) {
        values[c] = at_zero[-values[c]];
        total += ((uint32_t)values[c] + (1 << 11)) >> 12;
    }
    int bits = a->output.type == UINT8 ? 8 : 16;
    int shift = MAX(MIN(bit_length(total) + 11 - bits, 32), 1);
    uint32_t inverse = reciprocal(normalized(total, 32) - (1ll << 31)), most = (1 << bits) - 1;
    uint64_t both_halves = (1 << 30) + (1ull << (shift + 30)); // Of LiteRT's two roundings.
    int32_t lowest = bits == 8 ? 0 : INT16_MIN;
    for (int64_t c = 0; c < padded; c += LANES) EACH_LANE {
        uint64_t product = (uint64_t)(uint32_t)values[c + lane] * inverse;
        uint32_t steps = (product + both_halves) >> (31 + shift);
        values[c + lane] = MIN(steps, most) + lowest;
    }
}

INLINE int32_t interpolate(const int32_t *table, int32_t value) {
    int32_t at = MIN(MAX(value, INT16_MIN), INT16_MAX) + 32768, base = table[at >> 7];
    return base + (((table[(at >> 7) + 1] - base) * (at & 127) + 64) >> 7);
}

INLINE void short_softmax(const struct softmax *a, int32_t *values, int64_t depth) {
    const int32_t *table = a->table, mantissa = table[0], exponent = table[1];
    int32_t peak = highest(values, fill_lanes(values, depth, INT16_MIN));
    int64_t total = 0;
    for (int64_t c = 0; c < depth; c++)
        values[c] = scale_double(values[c] - peak, mantissa, exponent) + INT16_MAX;
    for (int64_t c = 0; c < depth; c++) total += values[c] = interpolate(table + 2, values[c]);
    int32_t fraction = ((normalized(total, 31) + (1 << 13)) >> 14) - (3 << 15);
    int64_t inverse = interpolate(table + 515, fraction);
    int shift = bit_length(total) - 1;
    for (int64_t c = 0; c < depth; c++)
        values[c] = MIN((values[c] * inverse + (int64_t)(1ull << shift >> 1)) >> shift, INT16_MAX);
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

INLINE void float_softmax(const struct softmax *a, union buffer *row, int64_t depth, int is_log,
                          int type, enum set set) {
    float *values = row->floats, beta = *(const float *)a->table, sums[LANES] = {0};
    int64_t padded = fill_lanes(row->ints, depth, row->ints[0]);
    int32_t top = INT32_MIN;
    for (int64_t c = 0; c < padded / LANES * LANES; c++) top = MAX(top, ordered(row->ints[c]));
    float peak = (union float_bits){.bits = ordered(top)}.real;
    for (int64_t c = 0; c < padded; c += LANES) {
        int32_t used = depth - c;
        EACH_LANE {
            float below = (values[c + lane] - peak) * beta;
            union float_bits term = {exponential(below, type == FLOAT32, set)};
            term.bits &= -(lane < used);
            sums[lane] += term.real;
            values[c + lane] = is_log ? below : term.real;
        }
    }
    float total = sum_of_lanes(sums);
    float factor = is_log ? 1 : 1 / total, offset = is_log ? logf(total) : 0;
    for (int64_t c = 0; c < padded; c += LANES)
        EACH_LANE values[c + lane] = values[c + lane] * factor - offset;
}

INLINE void softmax(const void *arguments, union buffer *row, int64_t depth, struct row results,
                    int64_t x, int type, enum set set) {
    const struct softmax *a = arguments;
    if (type == UINT8) byte_softmax(a, row->ints, depth);
    if (type == INT16) short_softmax(a, row->ints, depth);
    if (is_float(type) && a->is_log) float_softmax(a, row, depth, 1, type, set);
    if (is_float(type) && !a->is_log) float_softmax(a, row, depth, 0, type, set);
    for (int64_t c = 0; c < depth; c += LANES, next_group(&results, depth - c)) {
        if (is_float(type))
            store_floats(&results, x, row->floats + c, type, set);
        else
            store_ints(&results, x, row->ints + c, a->output.type == UINT8 ? UINT8 : INT16, set);
    }
}

enum term { VALUES, SQUARES, STORED_SQUARES };

INLINE float term_of(float value, enum term term) {
    if (term != STORED_SQUARES) return term == SQUARES ? value * value : value;
    float square = (value * value + 0.5f) - 0.5f; // A multiple of fp16's smallest step.
    return square < LARGEST_HALF ? square : LARGEST_HALF;
}

// Takes `mean` off a row whose last lanes hold zeros, and returns the sum of its terms.
INLINE float centred_sum(float *values, int64_t depth, float mean, enum term term) {
    float sums[LANES] = {0};
    if (mean != 0)
        for (int64_t c = 0; c < depth; c++) values[c] -= mean;
    for (int64_t c = 0; c < depth; c += LANES) {
        ONE_STEP_AT_A_TIME;
        EACH_LANE sums[lane] += term_of(values[c + lane], term);
    }
    return sum_of_lanes(sums);
}

INLINE void row_norm(const void *arguments, union buffer *row, int64_t depth, struct row results,
                     int64_t x, int type, enum set set) {
    const struct norm *a = arguments;
    const float *restrict gamma = a->affine, *restrict beta = gamma + depth;
    float *restrict values = row->floats;
    fill_lanes(row->ints, depth, 0);
    float mean = a->setting ? centred_sum(values, depth, 0, VALUES) / depth : 0;
    float variance = a->ceiling
                         ? fminf(centred_sum(values, depth, mean, STORED_SQUARES) / depth, a->ceiling)
                         : centred_sum(values, depth, mean, SQUARES) / depth;
    float scale = 1 / sqrtf(variance + (float)a->epsilon);
    for (int64_t c = 0; c < depth; c++) values[c] = values[c] * scale * gamma[c] + beta[c];
    for (int64_t c = 0; c < depth; c += LANES, next_group(&results, depth - c))
        store_floats(&results, x, values + c, type, set);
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

INLINE int32_t first_highest(int32_t *values, int64_t depth, int32_t flip, int type) {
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

INLINE void search(const void *arguments, union buffer *row, int64_t depth, struct row results,
                   int64_t x, int type, enum set set) {
    const struct search *a = arguments;
    int32_t flip = -(int32_t)a->is_min;
    int32_t first = type == UINT8 ? first_highest_byte(row->ints, depth, flip)
                                  : first_highest(row->ints, depth, flip, type);
    int64_t index = first;
    if (a->output.type == INT32)
        memcpy(pixel_at(&results, x), &first, sizeof first);
    else
        memcpy(pixel_at(&results, x), &index, sizeof index);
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
