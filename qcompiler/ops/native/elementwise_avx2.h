// The hot steps of `elementwise.c`, in AVX2.
#pragma once

#define LOAD_HALF(address) _mm_loadu_si128((const __m128i *)(address))
#define LOAD_WHOLE(address) _mm256_loadu_si256((const __m256i *)(address))
#define STORE(address, vector) _mm256_storeu_si256((__m256i *)(address), vector)

AVX2 INLINE __m256i widened_avx2(const uint8_t *from, int64_t at, int size) {
    if (size == 1) return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(from + at)));
    return _mm256_cvtepi16_epi32(LOAD_HALF(from + 2 * at));
}

AVX2 INLINE struct scaler_avx2 scaler_of(struct step step, int which, int bits) {
    int32_t exponent = step.exponents[which], right = -MIN(exponent, 0);
    __m256i mantissa = _mm256_set1_epi32(step.mantissas[which]);
    return (struct scaler_avx2){mantissa, mantissa, _mm256_set1_epi32(MAX(exponent, 0) + bits),
                                _mm256_set1_epi32(right), _mm256_set1_epi32(1u << right >> 1)};
}

AVX2 static inline void exact_avx2(struct step step, struct run run, int is_sum, int size) {
    struct scaler_avx2 first = scaler_of(step, 0, step.bits);
    struct scaler_avx2 second = scaler_of(step, 1, step.bits), last = scaler_of(step, 2, 0);
    struct output_range range = range_of(step);
    __m256i a_zero = _mm256_set1_epi32(step.zeros[0]), b_zero = _mm256_set1_epi32(step.zeros[1]);
    __m256i zero = _mm256_set1_epi32(range.zero), sign = _mm256_set1_epi32(step.sign);
    __m256i low = _mm256_set1_epi16(range.low), high = _mm256_set1_epi16(range.high);
    EACH_GROUP {
        __m256i sums[4];
        for (int part = 0; part < 4; part++) {
            __m256i a = _mm256_sub_epi32(widened_avx2(run.a, at + 8 * part, size), a_zero);
            __m256i b = _mm256_sub_epi32(widened_avx2(run.b, at + 8 * part, size), b_zero);
            __m256i total = _mm256_mullo_epi32(a, b);
            if (is_sum)
                total = _mm256_add_epi32(scale_double_avx2(a, first),
                                         _mm256_sign_epi32(scale_double_avx2(b, second), sign));
            sums[part] = scale_double_avx2(total, last);
        }
        if (size == 1) {
            STORE(run.to + at, to_bytes_avx2(sums[0], sums[1], sums[2], sums[3], range));
            continue;
        }
        for (int part = 0; part < 4; part += 2) {
            __m256i words = _mm256_packs_epi32(_mm256_add_epi32(sums[part], zero),
                                               _mm256_add_epi32(sums[part + 1], zero));
            words = _mm256_min_epi16(_mm256_max_epi16(words, low), high);
            STORE(run.to + 2 * (at + 8 * part), _mm256_permute4x64_epi64(words, 0xD8));
        }
    }
}

AVX2 __attribute__((noinline)) static void near_tie_avx2(const struct step *step, struct run run) {
    exact_avx2(*step, run, 1, 1);
}

AVX2 static inline void estimated_sum_avx2(struct step step, struct run run) {
    __m256i a_gain = _mm256_set1_epi32(step.gains[0]), b_gain = _mm256_set1_epi32(step.gains[1]);
    __m256i bias = _mm256_set1_epi32(step.bias), margin = _mm256_set1_epi32(step.margin);
    __m256i fraction = _mm256_set1_epi32(ESTIMATE_FRACTION);
    struct output_range range = {0, step.low, step.high};
    EACH_GROUP {
        __m256i sums[4], least = fraction;
        for (int part = 0; part < 4; part++) {
            __m256i a = _mm256_mullo_epi32(widened_avx2(run.a, at + 8 * part, 1), a_gain);
            __m256i b = _mm256_mullo_epi32(widened_avx2(run.b, at + 8 * part, 1), b_gain);
            __m256i total = _mm256_add_epi32(_mm256_add_epi32(a, bias), b);
            least = _mm256_min_epi32(least, _mm256_and_si256(total, fraction));
            sums[part] = _mm256_srai_epi32(total, ESTIMATE_BITS);
        }
        if (__builtin_expect(_mm256_movemask_epi8(_mm256_cmpgt_epi32(margin, least)), 0))
            near_tie_avx2(&step, (struct run){run.to + at, run.a + at, run.b + at, LANES});
        else
            STORE(run.to + at, to_bytes_avx2(sums[0], sums[1], sums[2], sums[3], range));
    }
}

// A shuffle looks up 16 entries, and gives 0 for a negative index. Each row of a half of the table
// is taken as its difference from the row before, so the rows up to an index add up to its entry.
AVX2 static inline void look_up_avx2(const uint8_t *table, struct run run) {
    __m256i rows[16], sixteen = _mm256_set1_epi8(16);
    for (int row = 0; row < 16; row++) {
        __m128i before = row % 8 ? LOAD_HALF(table + 16 * row - 16) : _mm_setzero_si128();
        rows[row] = _mm256_broadcastsi128_si256(_mm_xor_si128(LOAD_HALF(table + 16 * row), before));
    }
    EACH_GROUP {
        __m256i lower = _mm256_loadu_si256((const __m256i *)(run.a + at));
        __m256i upper = _mm256_xor_si256(lower, _mm256_set1_epi8(-128));
        __m256i found = _mm256_setzero_si256();
        for (int row = 0; row < 8; row++) {
            found ^= _mm256_shuffle_epi8(rows[row], lower);
            found ^= _mm256_shuffle_epi8(rows[8 + row], upper);
            lower = _mm256_subs_epi8(lower, sixteen), upper = _mm256_subs_epi8(upper, sixteen);
        }
        STORE(run.to + at, found);
    }
}

// Halves hold no NaN.
AVX2 INLINE __m256 combine_avx2(int kind, __m256 a, __m256 b) {
    __m256 sign = _mm256_set1_ps(-0.0f), least = _mm256_set1_ps(LEAST_DIVISOR);
    switch (kind) {
    case FLOAT_ADD: return a + b;
    case FLOAT_SUBTRACT: return a - b;
    case FLOAT_MULTIPLY: return a * b;
    case FLOAT_DIVIDE:
        least = _mm256_max_ps(_mm256_andnot_ps(sign, b), least);
        return a / _mm256_or_ps(least, _mm256_and_ps(sign, b));
    case FLOAT_MAXIMUM: return _mm256_max_ps(a, b);
    case FLOAT_MINIMUM: return _mm256_min_ps(a, b);
    case FLOAT_PRELU:
        return _mm256_blendv_ps(a * b, a, _mm256_cmp_ps(a, _mm256_setzero_ps(), _CMP_GE_OQ));
    case HARD_SWISH:
        b = _mm256_min_ps(_mm256_max_ps(a + 3, _mm256_setzero_ps()), _mm256_set1_ps(6));
        return a * b * (1 / 6.0f); // It rounds every half as the quotient does.
    default: return (a - b) * (a - b);
    }
}

AVX2 INLINE __m256 result_avx2(struct step step, __m256 a, __m256 b, int kind, int is_open) {
    __m256 value = combine_avx2(kind, a, b);
    if (is_open) return value;
    return _mm256_min_ps(_mm256_set1_ps(step.high), _mm256_max_ps(_mm256_set1_ps(step.low), value));
}

// The host's conversions were right unless an operand or a result has the top exponent. In an open
// step, such an operand always shows in the result.
AVX2 INLINE void halves_loop_avx2(struct step step, struct run run, int kind, int is_open) {
#define RESULTS(widen, at) \
    result_avx2(step, widen(LOAD_HALF(run.a + at)), widen(LOAD_HALF(run.b + at)), kind, is_open)
    __m256i top = _mm256_set1_epi16(TOP_EXPONENT);
    for (int64_t group = 0; group < 2 * run.length; group += 2 * LANES) {
        __m256i results[2], exponents = {0};
        UNROLLED for (int64_t k = 0, at = group; k < 2; k++, at += 32) {
            results[k] = _mm256_set_m128i(_mm256_cvtps_ph(RESULTS(_mm256_cvtph_ps, at + 16), 0),
                                          _mm256_cvtps_ph(RESULTS(_mm256_cvtph_ps, at), 0));
            __m256i own = results[k] & top;
            if (!is_open)
                own = _mm256_max_epu16(own, _mm256_max_epu16(LOAD_WHOLE(run.a + at) & top,
                                                             LOAD_WHOLE(run.b + at) & top));
            exponents = k ? _mm256_max_epu16(exponents, own) : own;
        }
        if (UNLIKELY(has_top_avx2(exponents)))
            UNROLLED for (int64_t k = 0, at = group; k < 2; k++, at += 32)
                results[k] = _mm256_set_m128i(round_top_avx2(RESULTS(widen_top_avx2, at + 16)),
                                              round_top_avx2(RESULTS(widen_top_avx2, at)));
        STORE(run.to + group, results[0]), STORE(run.to + group + 32, results[1]);
    }
#undef RESULTS
}

AVX2 static inline void halves_avx2(struct step step, struct run run, int kind) {
    int hides = kind == FLOAT_DIVIDE || kind == FLOAT_MAXIMUM || kind == FLOAT_MINIMUM;
    if (!hides && step.low == -INFINITY && step.high == INFINITY)
        halves_loop_avx2(step, run, kind, 1);
    else
        halves_loop_avx2(step, run, kind, 0);
}

AVX2 static inline void hard_swish_avx2(struct step step, struct run run) {
    halves_loop_avx2(step, run, HARD_SWISH, 1);
}
