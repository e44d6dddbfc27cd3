// Reads and writes runs of pixels of floats. In a block of halves they go two at a time.
#pragma once

#include "pixels.h"

// What turns sums into results.
struct epilogue {
    float bias[LANES] ALIGNED, low, high;
};

#if defined(__x86_64__)
typedef int16_t shorts32 __attribute__((vector_size(64)));

// Each takes the 16 channels of two pixels that lie in 64 bytes of a block. The last channels go
// first, so that `even` may run on into `odd`.
AVX2 static inline void widen_pair_avx2(const uint8_t *pair, float *even, float *odd) {
    __m256i apart = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    UNROLLED for (int at = 8; at >= 0; at -= 8) {
        __m256i both = _mm256_loadu_si256((const __m256i *)(pair + 4 * at));
        __m256 first, second;
        both = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(both, apart), 0xD8);
        widen_avx2(both, &first, &second);
        _mm256_storeu_ps(even + at, first), _mm256_storeu_ps(odd + at, second);
    }
}

AVX512 static inline void widen_pair_avx512(const uint8_t *pair, float *even, float *odd) {
    __m512i apart = (__m512i)(shorts32){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    __m512i both = _mm512_permutexvar_epi16(apart, _mm512_loadu_si512(pair));
    widen_avx512(both, _mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1), even, odd);
}

// These add a bias and clamp, if `epilogue` is not NULL. A NaN passes through, as in `clamp_float`.
AVX2 static inline void round_pair_avx2(uint8_t *pair, const float *from, int first,
                                        const struct epilogue *epilogue) {
    __m256i together = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    UNROLLED for (int at = first; at < first + 16; at += 8) {
        __m256 two[] = {_mm256_loadu_ps(from + at), _mm256_loadu_ps(from + LANES + at)};
        UNROLLED for (int n = 0; epilogue && n < 2; n++) {
            two[n] = two[n] + _mm256_load_ps(epilogue->bias + at);
            two[n] = _mm256_max_ps(_mm256_set1_ps(epilogue->low), two[n]);
            two[n] = _mm256_min_ps(_mm256_set1_ps(epilogue->high), two[n]);
        }
        __m256i halves = _mm256_permute4x64_epi64(round_avx2(two[0], two[1]), 0xD8);
        _mm256_storeu_si256((__m256i *)(pair + 4 * at), _mm256_shuffle_epi8(halves, together));
    }
}

AVX512 static inline void round_pair_avx512(uint8_t *pair, const float *from, int at,
                                            const struct epilogue *epilogue) {
    shorts32 together = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                         8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512 two[] = {_mm512_loadu_ps(from + at), _mm512_loadu_ps(from + LANES + at)};
    UNROLLED for (int n = 0; epilogue && n < 2; n++) {
        two[n] = two[n] + _mm512_load_ps(epilogue->bias + at);
        two[n] = _mm512_max_ps(_mm512_set1_ps(epilogue->low), two[n]);
        two[n] = _mm512_min_ps(_mm512_set1_ps(epilogue->high), two[n]);
    }
    __m512i halves = round_avx512(two[0], two[1]);
    _mm512_storeu_si512(pair + 4 * at, _mm512_permutexvar_epi16((__m512i)together, halves));
}

INLINE int begins_pair(const struct row *row, int64_t x, int64_t end, int type, enum set set) {
    return set != SET_PORTABLE && type == FLOAT16 && !row->is_flat && !((x + row->left) & 1) &&
           x + 1 < end;
}

// Runs the statement for each `pair` from `x` on. A row of a 16-bit block has two.
#define EACH_PAIR_OF_PIXELS(row, x, end, ...)                                                   \
    for (uint8_t *const *block = (row)->blocks + (x + (row)->left) / 4 * (row)->groups;         \
         x + 1 < end; block += (row)->groups) {                                                 \
        uint8_t *pair = *block + (row)->offset + ((x + (row)->left) & 2) * 2 * LANES;           \
        __VA_ARGS__;                                                                            \
        if (((x += 2) + (row)->left) & 2 && x + 1 < end) {                                      \
            pair += 4 * LANES, x += 2;                                                          \
            __VA_ARGS__;                                                                        \
        }                                                                                       \
    }

INLINE void widen_pair(const uint8_t *pair, float *even, float *odd, int is_deep, enum set set) {
    UNROLLED for (int at = 16; at >= 0; at -= 16) {
        if (at && !is_deep) continue;
        fetch_below(pair + 4 * at);
        if (set >= SET_AVX512) widen_pair_avx512(pair + 4 * at, even + at, odd + at);
        else widen_pair_avx2(pair + 4 * at, even + at, odd + at);
    }
}

INLINE void round_pair(uint8_t *pair, const float *from, int is_deep,
                       const struct epilogue *epilogue, enum set set) {
    UNROLLED for (int at = 0; at < LANES; at += 16) {
        // Zeros keep whatever reads whole blocks on its fast path.
        if (at && !is_deep) memset(pair + 4 * at, 0, 4 * 16);
        else if (set >= SET_AVX512) round_pair_avx512(pair, from, at, epilogue);
        else round_pair_avx2(pair, from, at, epilogue);
    }
}
#endif

// Loads the pixels from `x` to `end`, to places that are `pitch` floats apart.
// Lanes from `channels` on may be left as they are.
INLINE void load_float_run(const struct row *given, int64_t x, int64_t end, float *to,
                           int64_t pitch, int64_t channels, int type, enum set set) {
    const struct row own = *given, *row = &own; // A copy, which no store can alias.
    while (x < end) {
        ON_X86(if (begins_pair(row, x, end, type, set)) EACH_PAIR_OF_PIXELS(
            row, x, end, widen_pair(pair, to, to + pitch, channels > 16, set), to += 2 * pitch);)
        if (x < end) load_floats(row, x++, to, type, set), to += pitch;
    }
}

INLINE void store_float_run(const struct row *given, int64_t x, int64_t end, const float *from,
                            int64_t channels, const struct epilogue *epilogue, int type,
                            enum set set) {
    const struct row own = *given, *row = &own;
    ON_X86(if (begins_pair(row, x, end, type, set)) EACH_PAIR_OF_PIXELS(
        row, x, end, round_pair(pair, from, channels > 16, epilogue, set), from += 2 * LANES);)
    int is_whole = type == FLOAT16 && row->is_flat && row->lanes == LANES;
    uint8_t *flat = is_whole ? pixel_at(row, x) : NULL;
    for (; x < end; x++, from += LANES) {
        float results[LANES];
        if (!epilogue) copy_lanes(results, from, 4, set);
        else
            EACH_LANE results[lane] =
                clamp_float(from[lane] + epilogue->bias[lane], epilogue->low, epilogue->high);
        if (flat) round_lanes((uint16_t *)flat, results, set), flat += row->pixel_bytes;
        else store_floats(row, x, results, type, set);
    }
}
