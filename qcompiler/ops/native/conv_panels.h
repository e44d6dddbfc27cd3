// Turns some steps' stored weights into a panel for `multiply`, small enough for the L1 cache.
#pragma once

#include "conv.h"

#if defined(__x86_64__)
// Defines `add_zero_sums_SET`, which gathers what the input's zero point adds to each sum of QUADS.
#define ADD_ZERO_SUMS(set, target, vector)                                                         \
    target static inline void add_zero_sums_##set(const struct product *p, uint8_t zero_point,     \
                                                  words *zero_sums) {                              \
        enum { ROW = sizeof(words) / sizeof(vector) };                                             \
        typedef vector __attribute__((may_alias, aligned(1))) stored;                              \
        vector none = {0}, zero = none + (int32_t)(zero_point * 0x01010101u), totals[ROW];         \
        UNROLLED for (int v = 0; v < ROW; v++) totals[v] = ((stored *)zero_sums)[v];               \
        for (int64_t step = 0; step < p->steps; step++)                                            \
            /* From zero, so that no step waits for the product before it. */                      \
            UNROLLED for (int v = 0; v < ROW; v++)                                                 \
                totals[v] += add_quads_##set(none, zero, ((stored *)p->panel)[step * ROW + v]);    \
        UNROLLED for (int v = 0; v < ROW; v++) ((stored *)zero_sums)[v] = totals[v];               \
    }

ADD_ZERO_SUMS(vnni, AVX512, ints16)
ON_AVX_VNNI(ADD_ZERO_SUMS(avxvnni, AVX2, ints8))

AVX2 static inline void widen_quads_avx2(const uint8_t *from, int64_t steps, words *panel,
                                         int flip, int zero) {
    __m256i first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1));
    __m256i second = _mm256_or_si256(first, _mm256_set1_epi8(2));
    __m256i flips = _mm256_set1_epi8(flip), zeros = _mm256_set1_epi16(zero);
    for (int64_t step = 0; step < steps; step += 2, from += 128) {
        for (int v = 0; v < 4; v++) {
            __m256i bytes = _mm256_xor_si256(_mm256_loadu_si256((const __m256i *)from + v), flips);
            ((__m256i *)&panel[step])[v] =
                _mm256_sub_epi16(_mm256_shuffle_epi8(bytes, first), zeros);
            ((__m256i *)&panel[step + 1])[v] =
                _mm256_sub_epi16(_mm256_shuffle_epi8(bytes, second), zeros);
        }
    }
}

// The host's own conversion. Returns 0 if that was wrong for any half.
AVX2 static inline int widen_ordinary_avx2(const uint8_t *from, int64_t steps, words *panel,
                                           struct streams *next) {
    __m256i top = _mm256_set1_epi16(TOP_EXPONENT), highest = {0};
    for (int64_t step = 0; step < steps; step++, from += 2 * LANES) {
        if (next && step % STREAMS == 0) fetch_streams(next, 1);
        UNROLLED for (int v = 0; v < 4; v++)
            ((__m256 *)&panel[step])[v] = _mm256_cvtph_ps(_mm_loadu_si128((void *)(from + 16 * v)));
        UNROLLED for (int v = 0; v < 2; v++)
            highest = _mm256_max_epu16(highest, _mm256_loadu_si256((void *)(from + 32 * v)) & top);
    }
    return !has_top_avx2(highest);
}
#endif

// VNNI takes signed bytes as they are. With `is_ragged`, the last step's pixels hold anything past
// the depth, so the weights there become zeros.
INLINE const uint8_t *signed_quads(const struct convolution *c, const uint8_t *from, int64_t steps,
                                   words *panel, int is_ragged) {
    int32_t flip = (c->weight_type == UINT8) * 0x80808080u, used = (1u << c->depth % 4 * 8) - 1;
    if (!flip && !is_ragged) return from;
    for (int64_t step = 0; step < steps; step++)
        EACH_LANE panel[step].ints[lane] = ((const any_word *)from)[step * LANES + lane] ^ flip;
    if (is_ragged) EACH_LANE panel[steps - 1].ints[lane] &= used;
    return (const uint8_t *)panel;
}

// Each row of four bytes makes two of pairs, less the zero point.
INLINE void widen_quads(const struct convolution *c, const uint8_t *restrict from, int64_t steps,
                        words *restrict panel, enum set set) {
    uint32_t flip = c->weight_type == UINT8 ? 0 : 128;
    int16_t zero = c->weight_zero + flip;
    ON_X86(if (set != SET_PORTABLE) return widen_quads_avx2(from, steps, panel, flip, zero);)
    for (int64_t step = 0; step < steps; step += 2, from += 128) {
        EACH_LANE {
            uint32_t bytes = ((const any_word *)from)[lane] ^ flip * 0x01010101;
            panel[step].ints[lane] = (bytes & 0xFF) | (bytes << 8 & 0xFF0000);
            panel[step + 1].ints[lane] = (bytes >> 16 & 0xFF) | (bytes >> 8 & 0xFF0000);
        }
        for (int at = 0; at < 2 * LANES; at++)
            panel[step].shorts[at] -= zero, panel[step + 1].shorts[at] -= zero;
    }
}

// Products of two 16-bit integers would overflow the sums, so weights go a byte at a time.
INLINE void split_pairs(const uint8_t *restrict from, int64_t steps, words *restrict panel,
                        int high) {
    for (int64_t step = 0; step < steps; step++) {
        int16_t whole[2 * LANES];
        memcpy(whole, from + step * sizeof whole, sizeof whole);
        for (int at = 0; at < 2 * LANES; at++)
            panel[step].shorts[at] = high ? whole[at] >> 8 : whole[at] & 0xFF;
    }
}

// It fetches as many bytes from `next`, unless that is NULL.
INLINE void widen_halves(const uint8_t *restrict from, int64_t steps, words *restrict panel,
                         struct streams *next, enum set set) {
    ON_X86(if (set == SET_AVX2 && widen_ordinary_avx2(from, steps, panel, next)) return;)
    for (int64_t step = 0; step < steps; step++) {
        if (next && step % STREAMS == 0) fetch_streams(next, 1);
        widen_lanes(panel[step].floats, (const uint16_t *)from + step * LANES, set);
    }
}

#if defined(__x86_64__)
#define WIDENED_ints8(at) (ints8)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves + at))
#define WIDENED_ints16(at) (ints16)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)halves + at))
#define FROM_HALVES(vector, v) FROM_PANEL(vector, v) = WIDENED_##vector(row * ROW + at + v)

AVX2 INLINE int are_finite_avx2(ints8 a, ints8 b) {
    __m256 zeros = ((__m256)a + (__m256)b) * 0;
    return !_mm256_movemask_ps(_mm256_cmp_ps(zeros, zeros, _CMP_UNORD_Q));
}

AVX512 INLINE int are_finite_avx512(ints16 a, ints16 b) {
    return !_mm512_fpclass_ps_mask((__m512)a + (__m512)b, 0x99);
}

// Defines `widening_tile_SET`, which makes the panel behind the products of the first pixels, and
// returns how many those are. The host takes the top exponent for infinity, and the sums show it.
#define WIDENING_TILE(set, target, vector, which, PIXELS)                                          \
    target __attribute__((noinline)) static int widening_tile_##set(const struct product *p,       \
                                                                    const uint8_t *halves) {       \
        const int first = 0, count = PIXELS, vectors = 2;                                          \
        for (int at = 0; at * sizeof(vector) < sizeof(words); at += vectors) {                     \
            int is_right;                                                                          \
            MULTIPLY_TILE(vector, add_floats_##set, FROM_HALVES,                                   \
                          (is_right = are_finite_##set(sums[0][0], sums[0][1])), PIXELS, 2)        \
            if (is_right) continue;                                                                \
            widen_halves(halves, p->steps, (words *)p->panel, NULL, which);                        \
            floats_##set##_tile(p, first, at, count, vectors);                                     \
        }                                                                                          \
        return count;                                                                              \
    }

WIDENING_TILE(avx2, AVX2, ints8, SET_AVX2, 6)
WIDENING_TILE(avx512, AVX512, ints16, SET_AVX512, 8)
#endif

// Makes the panel of `steps` from `first` on, out of one matrix of narrow weights.
INLINE void widen_narrow(const struct convolution *c, int64_t matrix, int64_t first, int64_t steps,
                         int64_t tap_steps, words *restrict panel, enum arithmetic kind) {
    int each = kind == QUADS ? 4 : kind == PAIRS ? 2 : 1, bits = c->bits, width = 32 / each;
    int64_t tap_words = (c->depth * bits + 31) / 32, at = first % tap_steps;
    int64_t tap = matrix * c->rows.kernel * c->columns.kernel + first / tap_steps;
    for (int64_t step = 0; step < steps; step++) {
        const any_word *from = (const any_word *)c->weights;
        from += (tap * tap_words + at * each * bits / 32) * LANES;
        int lowest = at * each * bits % 32;
        EACH_LANE {
            uint32_t word = 0;
            int32_t value = 0;
            UNROLLED for (int n = 0; n < each; n++) {
                value = (int32_t)((uint32_t)from[lane] << (32 - lowest - bits * (n + 1))) >> (32 - bits);
                word |= (value & ~0u >> (32 - width)) << n * width;
            }
            if (each == 1) panel[step].floats[lane] = value;
            else panel[step].ints[lane] = word;
        }
        if (++at == tap_steps) at = 0, tap++;
    }
}
