// Elementwise ops, as steps over runs of elements. `elementwise/binding.py` makes the steps.
// A step takes whole groups of 32 elements, and its result may lie on an operand.
#include "broadcast.h"
#include "pixels.h"
#include "requantize.h"

enum kind {
    OFFSET, LOOK_UP, LOOK_UP_PAIRS, TO_HALVES, TO_FLOATS, QUANTIZE, SUM, ESTIMATED_SUM, PRODUCT,
    FLOAT_ADD, FLOAT_SUBTRACT, FLOAT_MULTIPLY, FLOAT_DIVIDE,
    FLOAT_MAXIMUM, FLOAT_MINIMUM, FLOAT_PRELU, FLOAT_SQUARED_DIFFERENCE,
    HARD_SWISH, INTEGERS, INTEGERS_TO_FLOATS, COMPARE,
};

// Each array of three is for the two operands, then the result.
struct step {
    int32_t kind, sign, bits;
    int32_t margin, bias, gains[2];
    int32_t zeros[3], mantissas[3], exponents[3];
    float low, high, stepsize;
};

struct run {
    uint8_t *to;
    const uint8_t *a, *b;
    int64_t length;
    int is_shallow; // If so, every other group is padding.
};

#define ESTIMATE_BITS 20
#define ESTIMATE_FRACTION ((1 << ESTIMATE_BITS) - 1)
#define LEAST_DIVISOR (1 / 65504.0f) // Of halves, as in `functions.py`.
#define EACH_GROUP for (int64_t at = 0; at < run.length; at += LANES)

INLINE struct output_range range_of(struct step step) {
    return (struct output_range){step.zeros[2], step.low, step.high};
}

INLINE int32_t centred(const uint8_t *from, int64_t at, int32_t zero, int size) {
    int16_t word;
    if (size == 1) return from[at] - zero;
    memcpy(&word, from + 2 * at, 2);
    return word - zero;
}

INLINE void store_integers(uint8_t *to, const int32_t *values, int size) {
    uint8_t bytes[LANES];
    int16_t words[LANES];
    EACH_LANE bytes[lane] = words[lane] = values[lane];
    memcpy(to, size == 1 ? (void *)bytes : (void *)words, LANES * size);
}

// `scale_double` in one unsigned product and no branch, which even SSE2 can vectorize.
INLINE int32_t scaled(int32_t value, struct step step, int which) {
    uint32_t left = MAX(step.exponents[which], 0), right = -MIN(step.exponents[which], 0);
    uint32_t raised = (uint32_t)value << left, sign = (int32_t)raised >> 31;
    uint64_t product = (uint64_t)((raised ^ sign) - sign) * (uint32_t)step.mantissas[which];
    uint32_t high = (product + (uint32_t)((1 << 30) + sign)) >> 31;
    return (((high + (1u << right >> 1)) >> right) ^ sign) - sign;
}

INLINE void exact_group(struct step step, struct run run, int64_t at, int is_sum, int size) {
    struct output_range range = range_of(step);
    int32_t results[LANES];
    EACH_LANE {
        int32_t a = centred(run.a, at + lane, step.zeros[0], size);
        int32_t b = centred(run.b, at + lane, step.zeros[1], size), total = a * b;
        if (is_sum)
            total = scaled(a * (1 << step.bits), step, 0) +
                    scaled(b * (1 << step.bits), step, 1) * step.sign;
        results[lane] = to_stored(scaled(total, step, 2), range);
    }
    store_integers(run.to + at * size, results, size);
}

// LiteRT rounds a sum five times. One rounding gives the same, unless it is very nearly a tie.
INLINE void estimated_sum(struct step step, struct run run) {
    int32_t low = step.low, high = step.high;
    EACH_GROUP {
        int32_t results[LANES], is_near_tie = 0;
        EACH_LANE {
            int32_t total =
                run.a[at + lane] * step.gains[0] + run.b[at + lane] * step.gains[1] + step.bias;
            is_near_tie |= (total & ESTIMATE_FRACTION) - step.margin;
            results[lane] = MIN(MAX(total >> ESTIMATE_BITS, low), high);
        }
        if (is_near_tie < 0) exact_group(step, run, at, 1, 1);
        else store_integers(run.to + at, results, 1);
    }
}

// It is `b` that mostly broadcasts, so a run keeps to a few rows.
INLINE void look_up_pairs(const uint8_t *table, struct run run) {
#pragma GCC unroll 8
    for (int64_t at = 0; at < run.length; at++) run.to[at] = table[run.b[at] << 8 | run.a[at]];
}

#if defined(__x86_64__)
#include "elementwise_avx2.h"
#include "elementwise_avx512.h"
#endif

INLINE void exact(struct step step, struct run run, int is_sum, int size, enum set set) {
    ON_X86(if (set != SET_PORTABLE) return exact_avx2(step, run, is_sum, size);)
    EACH_GROUP exact_group(step, run, at, is_sum, size);
}

INLINE void load_reals(float *to, const uint8_t *from, int size, enum set set) {
    if (size == 4) return copy_lanes(to, from, 4, set);
    ON_X86(if (set >= SET_AVX512) return widen_halves_avx512(to, (const void *)from);)
    ON_X86(if (set == SET_AVX2) return widen_halves_avx2(to, (const void *)from);)
    EACH_LANE to[lane] = widen_half(centred(from, lane, 0, 2));
}

INLINE void store_reals(uint8_t *to, const float *from, int size, enum set set) {
    uint16_t halves[LANES];
    if (size == 4) return copy_lanes(to, from, 4, set);
    ON_X86(if (set >= SET_AVX512) return round_to_halves_avx512((void *)to, from);)
    ON_X86(if (set == SET_AVX2) return round_to_halves_avx2((void *)to, from);)
    EACH_LANE halves[lane] = round_to_half(from[lane]);
    memcpy(to, halves, sizeof halves);
}

INLINE float combine(int kind, float a, float b) {
    switch (kind) {
    case FLOAT_ADD: return a + b;
    case FLOAT_SUBTRACT: return a - b;
    case FLOAT_MULTIPLY: return a * b;
    case FLOAT_DIVIDE: return a / b;
    case FLOAT_MAXIMUM: return (a > b) | (a != a) ? a : b;
    case FLOAT_MINIMUM: return (a < b) | (a != a) ? a : b;
    case FLOAT_PRELU: return a * (a >= 0 ? 1 : b);
    default: return (a - b) * (a - b);
    }
}

INLINE void float_run(struct step step, struct run run, int kind, int size, enum set set) {
    ON_X86(if (set >= SET_AVX512 && size == 2 && kind <= FLOAT_MULTIPLY)
               return halves_avx512(step, run, kind);)
    ON_X86(if (set != SET_PORTABLE && size == 2) return halves_avx2(step, run, kind);)
    EACH_GROUP {
        float a[LANES], b[LANES];
        load_reals(a, run.a + at * size, size, set), load_reals(b, run.b + at * size, size, set);
        if (kind == FLOAT_DIVIDE && size == 2)
            EACH_LANE b[lane] = copysignf(MAX(fabsf(b[lane]), LEAST_DIVISOR), b[lane]);
        EACH_LANE {
            float value = combine(kind, a[lane], b[lane]);
            value = value < step.low ? step.low : value;
            a[lane] = value > step.high ? step.high : value;
        }
        store_reals(run.to + at * size, a, size, set);
    }
}

INLINE void recast(struct run run, int from, int to, enum set set) {
    EACH_GROUP {
        float reals[LANES];
        load_reals(reals, run.a + at * from, from, set);
        store_reals(run.to + at * to, reals, to, set);
    }
}

INLINE void quantize_lanes(struct step step, float *reals, int32_t *results) {
    float low = step.low - step.zeros[2], high = step.high - step.zeros[2];
    EACH_LANE {
        float steps = reals[lane] / step.stepsize;
        // Adding just under a half, then truncating, rounds ties away and nothing else up.
        steps += __builtin_copysignf(0.49999997f, steps);
        steps = steps > low ? steps : low;
        reals[lane] = steps < high ? steps : high;
    }
    EACH_LANE results[lane] = (int32_t)reals[lane] + step.zeros[2];
}

INLINE void quantize(struct step step, struct run run, int from, int to, enum set set) {
    EACH_GROUP {
        float reals[LANES];
        int32_t results[LANES];
        load_reals(reals, run.a + at * from, from, set);
        quantize_lanes(step, reals, results);
        if (to == 1) store_integers(run.to + at, results, 1);
        else store_integers(run.to + at * 2, results, 2);
    }
}

// From signed integers of 32 or 64 bits, as C converts them.
INLINE void convert_integers(struct run run, int from, int to, int gives_floats) {
    for (int64_t at = 0; at < run.length; at++) {
        int32_t value;
        memcpy(&value, run.a + at * from, sizeof value);
        memcpy(run.to + at * to, gives_floats ? (void *)&(float){value} : &(int64_t){value}, to);
    }
}

INLINE int64_t integer_at(const uint8_t *from, int64_t at, int size) {
    int64_t value = 0;
    memcpy(&value, from + at * size, size);
    return size == 4 ? (int32_t)value : value;
}

// Of signed integers. `outcomes` has a bit for each that passes: less, equal and greater.
INLINE void compare(struct run run, uint32_t outcomes, int size) {
    for (int64_t at = 0; at < run.length; at++) {
        int64_t a = integer_at(run.a, at, size), b = integer_at(run.b, at, size);
        run.to[at] = outcomes >> ((a >= b) + (a > b)) & 1;
    }
}

INLINE void look_up(const uint8_t *table, struct run run, int from, int to) {
#pragma GCC unroll 8
    for (int64_t at = 0; at < run.length; at++) {
        size_t index = (uint16_t)centred(run.a, at, 0, from);
        memcpy(run.to + at * to, table + index * to, to);
    }
}

// No vector instruction helps here, so it pays to pass over padding, and to store four at once.
INLINE void look_up_words(const uint8_t *table, struct run run) {
    EACH_GROUP {
        if (run.is_shallow && at & LANES) {
            memset(run.to + 2 * at, 0, 2 * LANES);
            continue;
        }
        UNROLLED for (int64_t first = at; first < at + LANES; first += 4) {
            uint64_t four = 0;
            UNROLLED for (int n = 0; n < 4; n++) {
                size_t index = (uint16_t)centred(run.a, first + n, 0, 2);
                four |= (uint64_t)(uint16_t)centred(table, index, 0, 2) << 16 * n;
            }
            __asm__("" : "+r"(four)); // Or GCC vectorizes it, badly.
            memcpy(run.to + 2 * first, &four, sizeof four);
        }
    }
}

INLINE void look_up_any(const uint8_t *table, struct run run, int from, int to) {
    if (to == 1) look_up(table, run, from, 1);
    else if (to == 2 && from == 2) look_up_words(table, run);
    else if (to == 2) look_up(table, run, from, 2);
    else if (to == 4) look_up(table, run, from, 4);
    else look_up(table, run, from, 8);
}

#define FLOAT_CASE(kind) \
    case kind:           \
        return to == 2 ? float_run(step, run, kind, 2, set) : float_run(step, run, kind, 4, set)

// `from` and `to` are the bytes of an element of `a` and of the result.
INLINE void apply(struct step step, const uint8_t *table, struct run run, int from, int to,
                  enum set set) {
    ON_X86(if (set >= SET_AVX512 && from == 1 && to == 1) run = begin_avx512(step, table, run);)
    if (!run.length) return;
    switch (step.kind) {
    case OFFSET:
        for (int64_t at = 0; at < run.length; at++) run.to[at] = run.a[at] + step.zeros[2];
        return;
    case HARD_SWISH: // It has its table too.
        ON_X86(if (set >= SET_AVX512) return halves_avx512(step, run, HARD_SWISH);)
        ON_X86(if (set != SET_PORTABLE) return hard_swish_avx2(step, run);)
        return look_up_words(table, run);
    case INTEGERS:
        return to == 8 ? convert_integers(run, 4, 8, 0) : convert_integers(run, 8, 4, 0);
    case INTEGERS_TO_FLOATS: return convert_integers(run, 4, 4, 1);
    case COMPARE: return from == 4 ? compare(run, step.bits, 4) : compare(run, step.bits, 8);
    case LOOK_UP:
        ON_X86(if (set != SET_PORTABLE && from == 1 && to == 1) return look_up_avx2(table, run);)
        return from == 1 ? look_up_any(table, run, 1, to) : look_up_any(table, run, 2, to);
    case LOOK_UP_PAIRS:
        ON_X86(if (set >= SET_AVX512) return look_up_pairs_avx512(table, run);)
        return look_up_pairs(table, run);
    case TO_HALVES: return recast(run, 4, 2, set);
    case TO_FLOATS: return recast(run, 2, 4, set);
    case QUANTIZE:
        return from == 2 ? quantize(step, run, 2, to, set) : quantize(step, run, 4, to, set);
    case SUM: return to == 1 ? exact(step, run, 1, 1, set) : exact(step, run, 1, 2, set);
    case PRODUCT: return to == 1 ? exact(step, run, 0, 1, set) : exact(step, run, 0, 2, set);
    case ESTIMATED_SUM:
        ON_X86(if (set != SET_PORTABLE) return estimated_sum_avx2(step, run);)
        return estimated_sum(step, run);
    FLOAT_CASE(FLOAT_ADD);
    FLOAT_CASE(FLOAT_SUBTRACT);
    FLOAT_CASE(FLOAT_MULTIPLY);
    FLOAT_CASE(FLOAT_DIVIDE);
    FLOAT_CASE(FLOAT_MAXIMUM);
    FLOAT_CASE(FLOAT_MINIMUM);
    FLOAT_CASE(FLOAT_PRELU);
    FLOAT_CASE(FLOAT_SQUARED_DIFFERENCE);
    }
}

struct arguments {
    const struct step *steps;
    int64_t count;
    const uint8_t *table;
    struct walk walk;
};

INLINE void elementwise(const struct arguments *job, uint32_t part, uint32_t parts, enum set set) {
    const struct plan *plan = job->walk.plan;
    const struct route *routes = plan->routes;
    struct cursor cursor;
    uint8_t spare[1 + MOST_OPERANDS][LANES * sizeof(int64_t)] ALIGNED = {0};
    begin_walk(&job->walk, &cursor);
    // Other layers will have evicted a table of words, which look-ups fetch a miss at a time.
    int are_words = routes[0].size == 2 && routes[1].size == 2;
    if (job->steps->kind == LOOK_UP && are_words && plan->runs > 16)
        for (int64_t at = 0; at < 2 << 16; at += 64) __builtin_prefetch(job->table + at, 0, 2);
    EACH_OF_SHARE(number, plan->runs) {
        seek(&job->walk, &cursor, number);
        int64_t rest = cursor.length % LANES, whole = cursor.length - rest;
        uint8_t **data = cursor.data, *end = data[0] + whole * routes[0].size;
        // A second pass takes what is left after the whole groups, through spare memory.
        for (int64_t length = whole;; length = LANES) {
            for (int at = 0; at < job->count; at++) {
                struct run run = {data[0], data[!at], data[MIN(at + 2, plan->operands)], length,
                                  cursor.is_shallow};
                apply(job->steps[at], job->table, run, routes[1].size, routes[0].size, set);
            }
            if (!rest || data[0] == spare[0]) break;
            for (int at = 0; at <= plan->operands; at++) {
                int64_t size = routes[at].size;
                if (at) memcpy(spare[at], data[at] + whole * size, rest * size);
                data[at] = spare[at];
            }
        }
        if (rest) memcpy(end, spare[0], rest * routes[0].size);
    }
}

// Between blocks of bytes and blocks of 16 bits, whose pixels lie in different orders.
struct reblock {
    struct image input, output;
    const void *detail; // A table for bytes, or the step that quantizes halves.
};

INLINE void reblock(const struct reblock *job, uint32_t part, uint32_t parts, enum set set) {
    const struct image *input = &job->input;
    int64_t groups = groups_of(input), height = input->height;
    EACH_OF_SHARE(at, input->batches * height * groups) {
        int64_t group = at % groups, y = at / groups % height, batch = at / groups / height;
        struct row from = row_of(input, batch, y, group);
        struct row to = row_of(&job->output, batch, y, group);
        for (int64_t x = 0; x < input->width; x++)
            if (input->type == UINT8) {
                const uint8_t *bytes = pixel_at(&from, x), *table = job->detail;
                uint8_t *words = pixel_at(&to, x & ~1) + x % 2 * 2;
                EACH_LANE memcpy(words + 4 * lane, table + 2 * bytes[lane], 2);
            } else {
                float reals[LANES];
                int32_t results[LANES];
                load_floats(&from, x, reals, FLOAT16, set);
                quantize_lanes(*(const struct step *)job->detail, reals, results);
                store_integers(pixel_at(&to, x), results, 1);
            }
    }
}

PIXEL_KERNEL(elementwise)
PIXEL_KERNEL(reblock)
