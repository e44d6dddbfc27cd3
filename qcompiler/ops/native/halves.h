// The HTP's fp16, as `qhpi/fp16.py` defines it: the top exponent holds numbers, results saturate,
// and a NaN is stored as 0. The host's conversions are right for every other exponent, so vector
// code tests for that one and seldom needs the `_top` functions.
#pragma once

#include "kernel.h"

#define TOP_EXPONENT 0x7C00
#define EXPONENT_STEP 0x0400
#define LARGEST_HALF 131008.0f
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

union float_bits {
    float real;
    uint32_t bits;
};

INLINE float widen_half(uint16_t half) {
    union float_bits value = {.bits = (half & 0x7FFFu) << 13 | (half & 0x8000u) << 16};
    return value.real * 0x1p112f;
}

INLINE uint16_t round_to_half(float real) {
    union float_bits value = {real}, size = {.bits = value.bits & 0x7FFFFFFF};
    union float_bits subnormal = {size.real + 0.5f};
    uint32_t normal = (size.bits - (112u << 23) + 0xFFF + (size.bits >> 13 & 1)) >> 13;
    uint32_t is_small = -(uint32_t)(size.bits < 113u << 23);
    uint32_t half = (is_small & subnormal.bits & 0x7FF) | (~is_small & MIN(normal, 0x7FFFu));
    return (half | (value.bits >> 16 & 0x8000)) & -(uint32_t)(size.bits <= 0x7F800000);
}

#if defined(__x86_64__)
AVX2 INLINE int has_top_avx2(__m256i halves) {
    __m256i top = _mm256_set1_epi16(TOP_EXPONENT);
    return _mm256_movemask_epi8(_mm256_cmpeq_epi16(halves & top, top));
}

AVX2 INLINE __m256 widen_top_avx2(__m128i halves) {
    __m128i top = _mm_set1_epi16(TOP_EXPONENT), is_top = _mm_cmpeq_epi16(halves & top, top);
    __m256 reals = _mm256_cvtph_ps(_mm_sub_epi16(halves, is_top & _mm_set1_epi16(EXPONENT_STEP)));
    return _mm256_blendv_ps(reals, reals + reals, (__m256)_mm256_cvtepi16_epi32(is_top));
}

AVX2 INLINE __m128i round_top_avx2(__m256 reals) {
    __m256 most = _mm256_set1_ps(LARGEST_HALF);
    reals = _mm256_and_ps(reals, _mm256_cmp_ps(reals, reals, _CMP_ORD_Q));
    reals = _mm256_min_ps(most, _mm256_max_ps(-most, reals));
    __m128i top = _mm_set1_epi16(TOP_EXPONENT), halves = _mm256_cvtps_ph(reals, 0);
    __m128i large = _mm_add_epi16(_mm256_cvtps_ph(reals * 0.5f, 0), _mm_set1_epi16(EXPONENT_STEP));
    return _mm_blendv_epi8(halves, large, _mm_cmpeq_epi16(halves & top, top));
}

// Sixteen values at a time.
AVX2 INLINE void widen_avx2(__m256i halves, __m256 *low, __m256 *high) {
    __m128i first = _mm256_castsi256_si128(halves), second = _mm256_extracti128_si256(halves, 1);
    if (UNLIKELY(has_top_avx2(halves)))
        *low = widen_top_avx2(first), *high = widen_top_avx2(second);
    else
        *low = _mm256_cvtph_ps(first), *high = _mm256_cvtph_ps(second);
}

AVX2 INLINE __m256i round_avx2(__m256 low, __m256 high) {
    __m256i halves = _mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0));
    if (UNLIKELY(has_top_avx2(halves)))
        return _mm256_set_m128i(round_top_avx2(high), round_top_avx2(low));
    return halves;
}

AVX512 INLINE int has_top_avx512(__m512i halves) {
    return _mm512_testn_epi16_mask(~halves, _mm512_set1_epi16(TOP_EXPONENT)) != 0;
}

AVX512 INLINE __m512 widen_top_avx512(__m256i halves) {
    __mmask16 is_top = _mm256_testn_epi16_mask(~halves, _mm256_set1_epi16(TOP_EXPONENT));
    halves = _mm256_mask_sub_epi16(halves, is_top, halves, _mm256_set1_epi16(EXPONENT_STEP));
    __m512 reals = _mm512_cvtph_ps(halves);
    return _mm512_mask_add_ps(reals, is_top, reals, reals);
}

AVX512 INLINE __m256i round_top_avx512(__m512 reals) {
    __m512 most = _mm512_set1_ps(LARGEST_HALF);
    __mmask16 is_number = _mm512_cmp_ps_mask(reals, reals, _CMP_ORD_Q);
    reals = _mm512_maskz_min_ps(is_number, most, _mm512_max_ps(-most, reals));
    __m256i halves = _mm512_cvtps_ph(reals, 0), step = _mm256_set1_epi16(EXPONENT_STEP);
    __mmask16 is_top = _mm256_testn_epi16_mask(~halves, _mm256_set1_epi16(TOP_EXPONENT));
    return _mm256_mask_add_epi16(halves, is_top, _mm512_cvtps_ph(reals * 0.5f, 0), step);
}

// Thirty-two values at a time. `all` holds both sixteens, in any order.
AVX512 INLINE void widen_avx512(__m512i all, __m256i first, __m256i second, float *low,
                                float *high) {
    int has_top = UNLIKELY(has_top_avx512(all));
    __m512 a = has_top ? widen_top_avx512(first) : _mm512_cvtph_ps(first);
    __m512 b = has_top ? widen_top_avx512(second) : _mm512_cvtph_ps(second);
    _mm512_storeu_ps(low, a), _mm512_storeu_ps(high, b);
}

AVX512 INLINE __m512i joined_avx512(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

AVX512 INLINE __m512i round_avx512(__m512 low, __m512 high) {
    __m512i halves = joined_avx512(_mm512_cvtps_ph(low, 0), _mm512_cvtps_ph(high, 0));
    if (UNLIKELY(has_top_avx512(halves)))
        return joined_avx512(round_top_avx512(low), round_top_avx512(high));
    return halves;
}
#endif
