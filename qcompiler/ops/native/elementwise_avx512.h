// The hot steps of `elementwise.c`, in AVX-512. Those on bytes take two groups at a time.
#pragma once

#define EACH_PAIR for (int64_t at = 0; at < run.length; at += 2 * LANES)

AVX512 INLINE __m512i widened_avx512(const uint8_t *from) {
    return _mm512_cvtepu8_epi32(LOAD_HALF(from));
}

// For a multiplier under a half. Doubling the product puts LiteRT's first rounding in the high word
// of the scaled one. The second rounds ties away from zero, so it takes one off a negative.
AVX512 static inline void product_avx512(struct step step, struct run run) {
    int right = -step.exponents[2];
    __m512i a_zero = _mm512_set1_epi32(step.zeros[0]), b_zero = _mm512_set1_epi32(step.zeros[1]);
    __m512i mantissa = _mm512_set1_epi32(step.mantissas[2]), shift = _mm512_set1_epi32(right);
    __m512i nudge = _mm512_set1_epi64(((1ull << right) + 1) << 31);
    struct output_range range = range_of(step);
    EACH_PAIR {
        __m512i results[4];
        UNROLLED for (int part = 0; part < 4; part++) {
            __m512i a = _mm512_sub_epi16(widened_avx512(run.a + at + 16 * part), a_zero);
            __m512i b = _mm512_sub_epi16(widened_avx512(run.b + at + 16 * part), b_zero);
            __m512i twice = _mm512_madd_epi16(a, _mm512_add_epi16(b, b));
            __m512i even = _mm512_mul_epi32(twice, mantissa) + nudge;
            __m512i odd = _mm512_mul_epi32(_mm512_shuffle_epi32(twice, 0xF5), mantissa) + nudge;
            __m512i sign = _mm512_srai_epi32(twice, 31);
            __m512i high = _mm512_add_epi32(high_words_avx512(even, odd), sign);
            results[part] = _mm512_srav_epi32(high, shift);
        }
        __m512i bytes = to_bytes_avx512(results[0], results[1], results[2], results[3], range);
        _mm512_storeu_si512(run.to + at, bytes);
    }
}

AVX512 static inline void estimated_sum_avx512(struct step step, struct run run) {
    __m512i a_gain = _mm512_set1_epi32(step.gains[0]), b_gain = _mm512_set1_epi32(step.gains[1]);
    __m512i bias = _mm512_set1_epi32(step.bias), margin = _mm512_set1_epi32(step.margin);
    __m512i fraction = _mm512_set1_epi32(ESTIMATE_FRACTION);
    struct output_range range = {0, step.low, step.high};
    EACH_PAIR {
        __m512i sums[4], least = fraction;
        UNROLLED for (int part = 0; part < 4; part++) {
            __m512i a = _mm512_mullo_epi32(widened_avx512(run.a + at + 16 * part), a_gain);
            __m512i b = _mm512_mullo_epi32(widened_avx512(run.b + at + 16 * part), b_gain);
            __m512i total = _mm512_add_epi32(_mm512_add_epi32(a, bias), b);
            least = _mm512_min_epi32(least, total & fraction);
            sums[part] = _mm512_srai_epi32(total, ESTIMATE_BITS);
        }
        if (__builtin_expect(_mm512_cmpgt_epi32_mask(margin, least), 0))
            near_tie_avx2(&step, (struct run){run.to + at, run.a + at, run.b + at, 2 * LANES});
        else
            _mm512_storeu_si512(run.to + at,
                                to_bytes_avx512(sums[0], sums[1], sums[2], sums[3], range));
    }
}

// The table as 128 words, of which each holds two entries. Each word of `index` is below 256.
AVX512 INLINE __m512i entries_avx512(const __m512i *rows, __m512i index) {
    __m512i word = _mm512_srli_epi16(index, 1);
    __m512i found = _mm512_mask_blend_epi16(_mm512_movepi16_mask(_mm512_slli_epi16(index, 8)),
                                            _mm512_permutex2var_epi16(rows[0], word, rows[1]),
                                            _mm512_permutex2var_epi16(rows[2], word, rows[3]));
    return _mm512_srlv_epi16(found, _mm512_slli_epi16(index & _mm512_set1_epi16(1), 3));
}

AVX512 static inline void look_up_avx512(const uint8_t *table, struct run run) {
    __m512i rows[4], low_byte = _mm512_set1_epi16(255);
    for (int row = 0; row < 4; row++) rows[row] = _mm512_loadu_si512(table + 64 * row);
    EACH_PAIR {
        __m512i bytes = _mm512_loadu_si512(run.a + at);
        __m512i even = entries_avx512(rows, bytes & low_byte) & low_byte;
        __m512i odd = entries_avx512(rows, _mm512_srli_epi16(bytes, 8));
        _mm512_storeu_si512(run.to + at, even | _mm512_slli_epi16(odd, 8));
    }
}

// A group that shares its `b`, as a norm's channels do their mean, keeps to one row of the table.
AVX512 static inline void look_up_pairs_avx512(const uint8_t *table, struct run run) {
    EACH_GROUP {
        __m256i b = LOAD_WHOLE(run.b + at);
        if (_mm256_cmpneq_epi8_mask(b, _mm256_set1_epi8(run.b[at]))) {
            look_up_pairs(table, (struct run){run.to + at, run.a + at, run.b + at, LANES});
            continue;
        }
        __m512i rows[4], index = _mm512_cvtepu8_epi16(LOAD_WHOLE(run.a + at));
        for (int n = 0; n < 4; n++) rows[n] = _mm512_loadu_si512(table + 256 * run.b[at] + 64 * n);
        STORE(run.to + at, _mm512_cvtepi16_epi8(entries_avx512(rows, index)));
    }
}

// Does what it can of a step on bytes, and returns the rest.
AVX512 static inline struct run begin_avx512(struct step step, const uint8_t *table,
                                             struct run run) {
    int64_t done = run.length & -2 * LANES;
    struct run pairs = {run.to, run.a, run.b, done};
    int is_plain = (uint32_t)(step.zeros[0] | step.zeros[1]) < 256 && step.exponents[2] < 0 &&
                   step.exponents[2] > -31;
    if (step.kind == PRODUCT && is_plain) product_avx512(step, pairs);
    else if (step.kind == ESTIMATED_SUM) estimated_sum_avx512(step, pairs);
    else if (step.kind == LOOK_UP) look_up_avx512(table, pairs);
    else return run;
    return (struct run){run.to + done, run.a + done, run.b + done, run.length - done};
}

AVX512 INLINE __m512 result_avx512(struct step step, __m512 a, __m512 b, int kind, int is_open) {
    if (kind == HARD_SWISH) // As `combine_avx2` has it.
        return a * _mm512_min_ps(_mm512_max_ps(a + 3, (__m512){0}), _mm512_set1_ps(6)) * (1 / 6.0f);
    __m512 value = kind == FLOAT_ADD ? a + b : kind == FLOAT_SUBTRACT ? a - b : a * b;
    if (is_open) return value;
    return _mm512_min_ps(_mm512_set1_ps(step.high), _mm512_max_ps(_mm512_set1_ps(step.low), value));
}

// As `halves_loop_avx2`.
AVX512 INLINE void halves_loop_avx512(struct step step, struct run run, int kind, int is_open) {
#define RESULTS(widen, at) \
    result_avx512(step, widen(LOAD_WHOLE(run.a + at)), widen(LOAD_WHOLE(run.b + at)), kind, is_open)
    for (int64_t at = 0; at < 2 * run.length; at += 2 * LANES) {
        __m512i results = joined_avx512(_mm512_cvtps_ph(RESULTS(_mm512_cvtph_ps, at), 0),
                                        _mm512_cvtps_ph(RESULTS(_mm512_cvtph_ps, at + 32), 0));
        __m512i top = _mm512_set1_epi16(TOP_EXPONENT), seen = results;
        __m512i a = _mm512_loadu_si512(run.a + at), b = _mm512_loadu_si512(run.b + at);
        if (!is_open) seen = _mm512_max_epu16(seen & top, _mm512_max_epu16(a & top, b & top));
        if (UNLIKELY(has_top_avx512(seen)))
            results = joined_avx512(round_top_avx512(RESULTS(widen_top_avx512, at)),
                                    round_top_avx512(RESULTS(widen_top_avx512, at + 32)));
        _mm512_storeu_si512(run.to + at, results);
    }
#undef RESULTS
}

AVX512 static inline void halves_avx512(struct step step, struct run run, int kind) {
    if (kind == HARD_SWISH || (step.low == -INFINITY && step.high == INFINITY))
        halves_loop_avx512(step, run, kind, 1);
    else
        halves_loop_avx512(step, run, kind, 0);
}
