// Scales sums to stored results exactly as LiteRT does. `requantize.py` is the twin, and packs
// the table: for each group of 32 channels, a `struct scaling`.
#pragma once

#include "kernel.h"

struct scaling {
    int32_t bias[32];
    int32_t mantissa[32]; // For FLOAT rounding, these two are the low and high words of a double.
    int32_t exponent[32];
};

// The table of an op with 16-bit activations, whose bias has 64 bits.
struct wide_scaling {
    struct scaling low;
    int32_t bias_high[32];
};

enum rounding { ROUND_DOUBLE, ROUND_FLOAT, ROUND_WIDE };

// Two roundings: of the product's high half, then of the shift. Loops over this vectorize.
INLINE int32_t scale_double(int32_t sum, int32_t mantissa, int32_t exponent) {
    uint32_t left = MAX(exponent, 0) & 31, right = -MIN(exponent, 0) & 31;
    int32_t raised = (int32_t)((uint32_t)sum << left);
    int32_t high = (int32_t)(((int64_t)raised * mantissa + (1 << 30)) >> 31);
    uint32_t size = ((high < 0 ? -(uint32_t)high : (uint32_t)high) + (1u << right >> 1)) >> right;
    return high < 0 ? -size : size;
}

// One rounding, of a product with the mantissa's top 16 bits.
INLINE int32_t scale_wide(int64_t sum, int32_t mantissa, int32_t exponent) {
    int64_t narrow = MIN(((int64_t)mantissa + (1 << 15)) >> 16, 32767);
    int64_t right = (15 - exponent) & 63, product = sum * narrow;
    return (int32_t)((product >> right) + (product * 2 >> right & 1)); // This form vectorizes.
}

// Adding this to a magnitude, then truncating, rounds ties away from zero and nothing else up.
#define JUST_UNDER_HALF 0.49999999999999994
// Far outside every stored type, and far inside int32_t.
#define SATURATED 1e9

INLINE double real_multiplier(const struct scaling *table, int channel) {
    uint64_t bits =
        (uint64_t)(uint32_t)table->exponent[channel] << 32 | (uint32_t)table->mantissa[channel];
    double multiplier;
    memcpy(&multiplier, &bits, sizeof bits);
    return multiplier;
}

// One rounding, of a product in double precision.
INLINE int32_t scale_float(double sum, double multiplier) {
    double product = sum * multiplier;
    product += __builtin_copysign(JUST_UNDER_HALF, product);
    product = product > -SATURATED ? product : -SATURATED;
    return (int32_t)(product < SATURATED ? product : SATURATED);
}

// What turns a scaled sum into a stored result. It fits in a kernel's struct as three fields.
struct output_range {
    int64_t zero, low, high;
};

INLINE int32_t to_stored(int32_t scaled, struct output_range range) {
    int32_t low = range.low - range.zero, high = range.high - range.zero;
    return MIN(MAX(scaled, low), high) + (int32_t)range.zero;
}

// The multipliers of 32 channels, for vectors without a signed product or a shift for each lane.
struct scaler {
    uint32_t raise[32], mantissa[32], half[32], lower[32];
    int raises;
};

INLINE void load_scaler(const struct scaling *table, struct scaler *by) {
    by->raises = 0;
    for (int lane = 0; lane < 32; lane++) {
        int32_t exponent = table->exponent[lane];
        uint32_t right = -MIN(exponent, 0) & 31;
        by->raises |= exponent > 0;
        by->raise[lane] = 1u << (MAX(exponent, 0) & 31);
        by->mantissa[lane] = table->mantissa[lane];
        by->half[lane] = 1u << right >> 1;
        by->lower[lane] = 1u << (31 - right);
    }
}

// `to_stored(scale_double(sum))` of 32 sums that hold their bias, as bytes. It changes the sums.
INLINE void scale_to_bytes(int32_t *restrict sums, const struct scaler *restrict by,
                           struct output_range range, uint8_t *restrict to) {
    int16_t zero = range.zero, low = range.low, high = range.high, scaled[32];
    if (by->raises)
        for (int lane = 0; lane < 32; lane++) sums[lane] *= by->raise[lane];
#if defined(__x86_64__) // Every such processor has SSE2, but compilers shuffle far more than this.
    __m128i quads[8];
    for (int v = 0; v < 8; v++) {
#define LOAD(array) _mm_loadu_si128((const __m128i *)(array) + v)
        __m128i sign = _mm_srai_epi32(LOAD(sums), 31), halves[2];
        __m128i size = _mm_sub_epi32(_mm_xor_si128(LOAD(sums), sign), sign);
        __m128i nudge = _mm_add_epi32(_mm_set1_epi32(1 << 30), sign);
        for (int odd = 0; odd < 2; odd++) {
#define HALF(vector) (odd ? _mm_srli_epi64(vector, 32) : (vector))
            __m128i own = odd ? HALF(nudge) : _mm_and_si128(nudge, _mm_set1_epi64x(UINT32_MAX));
            __m128i product = _mm_mul_epu32(HALF(size), HALF(LOAD(by->mantissa)));
            product = _mm_add_epi64(product, own);
            product = _mm_add_epi32(_mm_srli_epi64(product, 31), HALF(LOAD(by->half)));
            halves[odd] = _mm_srli_epi64(_mm_mul_epu32(product, HALF(LOAD(by->lower))), 31);
        }
#undef HALF
#undef LOAD
        size = _mm_or_si128(halves[0], _mm_slli_epi64(halves[1], 32));
        quads[v] = _mm_sub_epi32(_mm_xor_si128(size, sign), sign);
    }
    for (int v = 0; v < 4; v++) {
        __m128i shorts = _mm_packs_epi32(quads[2 * v], quads[2 * v + 1]);
        _mm_storeu_si128((__m128i *)scaled + v, _mm_adds_epi16(shorts, _mm_set1_epi16(zero)));
    }
#else
    for (int lane = 0; lane < 32; lane++) {
        uint32_t sign = sums[lane] >> 31, size = (sums[lane] ^ sign) - sign;
        size = ((uint64_t)size * by->mantissa[lane] + (uint32_t)((1u << 30) + sign)) >> 31;
        size = (uint64_t)(size + by->half[lane]) * by->lower[lane] >> 31;
        scaled[lane] = (MIN(size, 1u << 14) ^ sign) - sign + zero;
    }
#endif
    for (int lane = 0; lane < 32; lane++) {
        int16_t floored = MAX(scaled[lane], low);
        to[lane] = MIN(floored, high);
    }
}

#if defined(__x86_64__)

// The multipliers of 16 channels, in registers.
struct scaler_avx512 {
    __m512i mantissa, odd_mantissa, left, right, half;
};

// The high words of the even lanes' products and of the odd lanes', each in its own lane.
AVX512 INLINE __m512i high_words_avx512(__m512i even, __m512i odd) {
    return _mm512_mask_shuffle_epi32(odd, 0x5555, even, 0xF5);
}

AVX512 INLINE struct scaler_avx512 load_scaler_avx512(const struct scaling *table, int channel) {
    __m512i mantissa = _mm512_loadu_si512(table->mantissa + channel);
    __m512i exponent = _mm512_loadu_si512(table->exponent + channel);
    __m512i left = _mm512_max_epi32(exponent, _mm512_setzero_si512());
    __m512i right = _mm512_sub_epi32(left, exponent);
    __m512i half = _mm512_srli_epi32(_mm512_sllv_epi32(_mm512_set1_epi32(1), right), 1);
    return (struct scaler_avx512){mantissa, _mm512_srli_epi64(mantissa, 32), left, right, half};
}

// `scale_double` of 16 sums, which already hold their bias.
AVX512 INLINE __m512i scale_double_avx512(__m512i sums, struct scaler_avx512 by) {
    __m512i nudge = _mm512_set1_epi64(1 << 30), raised = _mm512_sllv_epi32(sums, by.left);
    __m512i even = _mm512_add_epi64(_mm512_mul_epi32(raised, by.mantissa), nudge);
    __m512i odd = _mm512_mul_epi32(_mm512_srli_epi64(raised, 32), by.odd_mantissa);
    odd = _mm512_add_epi64(odd, nudge);
    __m512i high =
        _mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 31), _mm512_add_epi64(odd, odd));
    __m512i size = _mm512_srlv_epi32(_mm512_add_epi32(_mm512_abs_epi32(high), by.half), by.right);
    return _mm512_mask_sub_epi32(size, _mm512_movepi32_mask(high), _mm512_setzero_si512(), size);
}

// `to_stored` of four vectors, as 64 bytes in their order: two pixels of a crouton.
AVX512 INLINE __m512i to_bytes_avx512(__m512i a, __m512i b, __m512i c, __m512i d,
                                      struct output_range range) {
    __m512i zero = _mm512_set1_epi16(range.zero);
    __m512i bytes = _mm512_packus_epi16(_mm512_adds_epi16(_mm512_packs_epi32(a, b), zero),
                                        _mm512_adds_epi16(_mm512_packs_epi32(c, d), zero));
    bytes = _mm512_max_epu8(bytes, _mm512_set1_epi8(range.low));
    bytes = _mm512_min_epu8(bytes, _mm512_set1_epi8(range.high));
    __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_epi32(order, bytes);
}

// The multipliers of 8 channels.
struct scaler_avx2 {
    __m256i mantissa, odd_mantissa, left, right, half;
};

AVX2 INLINE __m256i high_words_avx2(__m256i even, __m256i odd) {
    return _mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xF5), odd, 0xAA);
}

AVX2 INLINE struct scaler_avx2 load_scaler_avx2(const struct scaling *table, int channel) {
    __m256i mantissa = _mm256_loadu_si256((const __m256i *)(table->mantissa + channel));
    __m256i exponent = _mm256_loadu_si256((const __m256i *)(table->exponent + channel));
    __m256i left = _mm256_max_epi32(exponent, _mm256_setzero_si256());
    __m256i right = _mm256_sub_epi32(left, exponent);
    __m256i half = _mm256_srli_epi32(_mm256_sllv_epi32(_mm256_set1_epi32(1), right), 1);
    return (struct scaler_avx2){mantissa, _mm256_srli_epi64(mantissa, 32), left, right, half};
}

AVX2 INLINE __m256i scale_double_avx2(__m256i sums, struct scaler_avx2 by) {
    __m256i nudge = _mm256_set1_epi64x(1 << 30), raised = _mm256_sllv_epi32(sums, by.left);
    __m256i even = _mm256_add_epi64(_mm256_mul_epi32(raised, by.mantissa), nudge);
    __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64(raised, 32), by.odd_mantissa);
    odd = _mm256_add_epi64(odd, nudge);
    __m256i high =
        _mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xAA);
    __m256i size = _mm256_srlv_epi32(_mm256_add_epi32(_mm256_abs_epi32(high), by.half), by.right);
    return _mm256_sign_epi32(size, high);
}

// `to_stored` of four vectors, as 32 bytes in their order: one pixel of a crouton.
AVX2 INLINE __m256i to_bytes_avx2(__m256i a, __m256i b, __m256i c, __m256i d,
                                  struct output_range range) {
    __m256i zero = _mm256_set1_epi16(range.zero);
    __m256i bytes = _mm256_packus_epi16(_mm256_adds_epi16(_mm256_packs_epi32(a, b), zero),
                                        _mm256_adds_epi16(_mm256_packs_epi32(c, d), zero));
    bytes = _mm256_max_epu8(bytes, _mm256_set1_epi8(range.low));
    bytes = _mm256_min_epu8(bytes, _mm256_set1_epi8(range.high));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// `scale_float` of 16 sums, which already hold their bias.
AVX512 INLINE __m512i scale_float_avx512(__m512i sums, const double *multipliers) {
    __m256i halves[] = {_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1)};
    UNROLLED for (int at = 0; at < 2; at++) {
        __m512d product = _mm512_cvtepi32_pd(halves[at]) * _mm512_loadu_pd(multipliers + 8 * at);
        __m512d sign = _mm512_and_pd(product, _mm512_set1_pd(-0.0));
        product += _mm512_or_pd(sign, _mm512_set1_pd(JUST_UNDER_HALF));
        // What is too low becomes INT32_MIN by itself.
        halves[at] = _mm512_cvttpd_epi32(_mm512_min_pd(_mm512_set1_pd(SATURATED), product));
    }
    return _mm512_inserti64x4(_mm512_castsi256_si512(halves[0]), halves[1], 1);
}

AVX2 INLINE __m256i scale_float_avx2(__m256i sums, const double *multipliers) {
    __m128i halves[] = {_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)};
    UNROLLED for (int at = 0; at < 2; at++) {
        __m256d product = _mm256_cvtepi32_pd(halves[at]) * _mm256_loadu_pd(multipliers + 4 * at);
        __m256d sign = _mm256_and_pd(product, _mm256_set1_pd(-0.0));
        product += _mm256_or_pd(sign, _mm256_set1_pd(JUST_UNDER_HALF));
        halves[at] = _mm256_cvttpd_epi32(_mm256_min_pd(_mm256_set1_pd(SATURATED), product));
    }
    return _mm256_set_m128i(halves[1], halves[0]);
}

// When negative results are clamped away and every channel shifts right, the two roundings come to
// one addition, and the product's high word needs only the rest of the shift.
INLINE int rounds_once(const struct scaling *table, int lanes, struct output_range range) {
    int all_shift = 1;
    for (int lane = 0; lane < 32; lane++)
        all_shift &= (lane >= lanes) | (table->exponent[lane] < 0);
    return all_shift && range.low >= range.zero;
}

// Defines `scale_SET`, which is `scale_double_SET`, or its shortcut where `rounds_once` allows.
#define SHORTCUT(set, target, vector, mm)                                                          \
    struct shortcut_##set {                                                                        \
        struct scaler_##set exact;                                                                 \
        vector even_nudge, odd_nudge, rest;                                                        \
    };                                                                                             \
    target INLINE struct shortcut_##set load_shortcut_##set(const struct scaling *table, int at) { \
        struct scaler_##set by = load_scaler_##set(table, at);                                     \
        vector one = mm##_set1_epi32(1), units = mm##_add_epi32(by.half, by.half) | one;           \
        return (struct shortcut_##set){by, mm##_srli_epi64(mm##_slli_epi64(units, 32), 2),         \
                                       mm##_slli_epi64(mm##_srli_epi64(units, 32), 30),            \
                                       mm##_sub_epi32(by.right, one)};                             \
    }                                                                                              \
    target INLINE vector scale_##set(vector sums, const struct shortcut_##set *by, int once) {     \
        if (!once) return scale_double_##set(sums, by->exact);                                     \
        vector even = mm##_mul_epi32(sums, by->exact.mantissa) + by->even_nudge;                   \
        vector odd = mm##_mul_epi32(mm##_shuffle_epi32(sums, 0xF5), by->exact.odd_mantissa);       \
        return mm##_srav_epi32(high_words_##set(even, odd + by->odd_nudge), by->rest);             \
    }

SHORTCUT(avx512, AVX512, __m512i, _mm512)
SHORTCUT(avx2, AVX2, __m256i, _mm256)

#endif
