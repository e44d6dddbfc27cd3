// Softmax of every type. `reductions/normalize.py` has the twin, and makes the tables.
#pragma once

#include "requantize.h"
#include "rows.h"

struct softmax {
    struct image input, output;
    const void *table;
    int64_t is_log;
};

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
    target static inline void look_up_##set(int32_t *to, const int32_t *table,                     \
                                            const int32_t *at) {                                   \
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

// In a table of 256, permutations find entries sooner than a gather does.
AVX512 static inline void look_up_bytes_avx512(int32_t *values, const int32_t *table) {
    UNROLLED for (int v = 0; v < 2; v++) {
        __m512i places = ((__m512i *)values)[v], found[8];
        UNROLLED for (int n = 0; n < 8; n++)
            found[n] = _mm512_permutex2var_epi32(_mm512_loadu_si512(table + 32 * n), places,
                                                 _mm512_loadu_si512(table + 32 * n + 16));
        UNROLLED for (int bit = 0; bit < 3; bit++) {
            __mmask16 is_set = _mm512_test_epi32_mask(places, _mm512_set1_epi32(32 << bit));
            UNROLLED for (int n = 0; n < 4 >> bit; n++)
                found[n] = _mm512_mask_blend_epi32(is_set, found[2 * n], found[2 * n + 1]);
        }
        ((__m512i *)values)[v] = found[0];
    }
}
#endif

// These take one group of lanes.
INLINE void look_up(int32_t *to, const int32_t *table, const int32_t *at, enum set set) {
    ON_X86(if (set >= SET_AVX512) return look_up_avx512(to, table, at);)
    ON_X86(if (set == SET_AVX2) return look_up_avx2(to, table, at);)
    EACH_LANE to[lane] = table[at[lane]];
}

INLINE void look_up_bytes(int32_t *values, const int32_t *table, enum set set) {
    ON_X86(if (set >= SET_AVX512) return look_up_bytes_avx512(values, table);)
    look_up(values, table, values, set);
}

INLINE void high_products(int32_t *values, uint32_t by, uint64_t nudge, enum set set) {
    ON_X86(if (set >= SET_AVX512) return high_products_avx512(values, by, nudge);)
    ON_X86(if (set == SET_AVX2) return high_products_avx2(values, by, nudge);)
    EACH_LANE values[lane] = ((uint64_t)(uint32_t)values[lane] * by + nudge) >> 32;
}

INLINE void byte_softmax(const struct softmax *a, const struct rows *rows, enum set set) {
    int32_t peaks[PIECE], bits = a->output.type == UINT8 ? 8 : 16, shifts[PIECE];
    int32_t lowest = bits == 8 ? 0 : INT16_MIN, table[256] ALIGNED;
    memcpy(table, a->table, sizeof table); // A copy, which no store can alias.
    uint32_t inverses[PIECE], most = (1 << bits) - 1;
    int64_t totals[PIECE] = {0};
    EACH_ROW peaks[n] = highest(INTS, fill_lanes(INTS, rows->depth, 0));
    EACH_ROW {
        uint32_t sums[LANES] = {0};
        EACH_GROUP {
            int32_t *values = INTS + c, used = rows->depth - c, peak = peaks[n];
            EACH_LANE values[lane] = peak - values[lane];
            look_up_bytes(values, table, set);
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
            if (left) {
                EACH_LANE values[lane] = scale_double(values[lane] - peak, mantissa, exponent);
            } else { // The same, of a distance.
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
