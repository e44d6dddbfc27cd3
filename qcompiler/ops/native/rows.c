// Softmax, norms and arg max along the channels. `reductions/` has the twins.
#include "rows.h"
#include "softmax.h"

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
        float squares = a->ceiling ? centred_sum(FLOATS, depth, means[n], STORED_SQUARES)
                                   : centred_sum(FLOATS, depth, means[n], SQUARES);
        float variance = a->ceiling ? fminf(squares / depth, a->ceiling) : squares / depth;
        scales[n] = 1 / sqrtf(variance + (float)a->epsilon);
    }
    EACH_ROW {
        float *restrict values = FLOATS, mean = means[n], scale = scales[n];
        for (int64_t c = 0; c < depth; c++)
            values[c] = (values[c] - mean) * scale * gamma[c] + beta[c];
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
