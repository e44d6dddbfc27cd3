// Reads and writes a tensor in any layout, 32 channels of one pixel at a time: the "lanes".
// `pixels.py` fills in `struct image`. Lanes past the last channel hold anything.
#pragma once

#include <math.h>

#include "halves.h"
#include "kernel.h"

#define LANES 32
#define PIECE 16 // Threads share out a row in pieces of this many pixels: an even number.
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_OF_SHARE(at, count)                                  \
    for (int64_t at = share_start(count, part, parts),            \
                 at##_end = share_start(count, part + 1, parts); \
         at < at##_end; at++)
// Keeps GCC from jamming the steps of a loop together, which leaves the lanes in it scalar.
#define ONE_STEP_AT_A_TIME __asm__ volatile("")
#define ALIGNED __attribute__((aligned(64)))

// As in `ElementType`. BYTES are those of UINT8, for a kernel that does not widen them.
enum element { BYTES = 0, UINT8 = 1, INT16 = 3, FLOAT32 = 4, INT32 = 5, FLOAT16 = 8 };

// A kernel here is `name(arguments, part, parts, set)`, where `set` is one of these constants, so
// that plain C can call on an instruction that the compiler would not find.
enum set { SET_PORTABLE, SET_AVX2, SET_AVX512, SET_VNNI };

#define PIXEL_KERNEL_FOR(name, suffix, target, set)                                         \
    target uint32_t name##_##suffix(const void *arguments, uint32_t part, uint32_t parts) { \
        name(arguments, part, parts, set);                                                  \
        return 0;                                                                           \
    }

#if defined(__x86_64__)
#define ON_X86(...) __VA_ARGS__
#else
#define ON_X86(...)
#endif

#define PIXEL_KERNEL(name)                                                 \
    PIXEL_KERNEL_FOR(name, portable, , SET_PORTABLE)                       \
    ON_X86(PIXEL_KERNEL_FOR(name, avx2, AVX2 __attribute__((flatten)), SET_AVX2)) \
    ON_X86(PIXEL_KERNEL_FOR(name, avx512, AVX512 __attribute__((flatten)), SET_AVX512))

// A flat tensor is described as one endless block for each batch and group of channels.
struct image {
    uint8_t *const *blocks;
    int64_t type, batches, height, width, channels;
    int64_t is_flat, top, left, block_rows, block_columns;
    int64_t row_bits, column_bits, row_bytes, pixel_bytes;
};

// One row of one group of channels.
struct row {
    uint8_t *const *blocks;
    int64_t groups, offset, left, column_bits, pixel_bytes;
    int lanes; // How many may be written.
    int is_flat;
    const uint8_t *end; // Of a flat tensor: loads may run on into later pixels, up to here.
};

INLINE int is_float(int type) { return type == FLOAT16 || type == FLOAT32; }

INLINE int64_t groups_of(const struct image *image) {
    return (image->channels + LANES - 1) / LANES;
}

INLINE int64_t low_bits(int64_t value, int64_t bits) { return value & (((int64_t)1 << bits) - 1); }

INLINE struct row row_of(const struct image *image, int64_t batch, int64_t y, int64_t group) {
    int64_t groups = groups_of(image), at = y + image->top, rows = image->batches * image->height;
    int64_t block_row = batch * image->block_rows + (at >> image->row_bits);
    return (struct row){
        image->blocks + block_row * image->block_columns * groups + group,
        groups,
        low_bits(at, image->row_bits) * image->row_bytes,
        image->left,
        image->column_bits,
        image->pixel_bytes,
        image->is_flat ? MIN(image->channels - group * LANES, LANES) : LANES,
        image->is_flat,
        image->is_flat ? image->blocks[0] + rows * image->row_bytes : NULL,
    };
}

INLINE uint8_t *pixel_at(const struct row *row, int64_t x) {
    int64_t at = x + row->left;
    return row->blocks[(at >> row->column_bits) * row->groups] + row->offset +
           low_bits(at, row->column_bits) * row->pixel_bytes;
}

// Returns where the pixels from `x` on stop lying `pixel_bytes` apart, or `end` if that is sooner.
INLINE int64_t run_end(const struct row *row, int64_t x, int64_t end) {
    int64_t columns = (int64_t)1 << row->column_bits;
    return MIN(x + columns - low_bits(x + row->left, row->column_bits), end);
}

#if defined(__x86_64__)
// Adds to each 32-bit sum the products of two pairs of 16-bit integers. It is a macro, as GCC
// copies a sum at every step if it passes through another vector type.
#define ADD_PAIR_PRODUCTS(sum, a, b, set)                                                  \
    do {                                                                                   \
        if (set == SET_VNNI) VNNI(vpdpwssd, sum, a, b);                                    \
        else __asm__("vpaddd %1, %0, %0"                                                   \
                     : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)(a), (__m512i)(b))));    \
    } while (0)

AVX2 static inline void bytes_to_shorts_avx2(int16_t *to, const uint8_t *from, int16_t zero) {
    for (int at = 0; at < LANES; at += 16) {
        __m256i shorts = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(from + at)));
        _mm256_storeu_si256((void *)(to + at), _mm256_sub_epi16(shorts, _mm256_set1_epi16(zero)));
    }
}

AVX2 static inline void bytes_to_ints_avx2(int32_t *to, const uint8_t *from) {
    for (int at = 0; at < LANES; at += 8)
        _mm256_storeu_si256((void *)(to + at),
                            _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(from + at))));
}

AVX512 static inline void bytes_to_ints_avx512(int32_t *to, const uint8_t *from) {
    for (int at = 0; at < LANES; at += 16)
        _mm512_storeu_si512(to + at,
                            _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(from + at))));
}

AVX512 static inline void copy_bytes_avx512(void *to, const void *from, int lanes) {
    __mmask32 mask = _bzhi_u32(~0u, lanes);
    _mm256_mask_storeu_epi8(to, mask, _mm256_maskz_loadu_epi8(mask, from));
}

AVX512 static inline void load_bytes_avx512(uint8_t *to, const void *from, int lanes) {
    _mm256_storeu_si256((__m256i *)to, _mm256_maskz_loadu_epi8(_bzhi_u32(~0u, lanes), from));
}

AVX512 static inline void load_words_avx512(uint16_t *to, const void *from, int lanes) {
    _mm512_storeu_si512(to, _mm512_maskz_loadu_epi16(_bzhi_u32(~0u, lanes), from));
}

AVX512 static inline void copy_words_avx512(void *to, const uint16_t *from, int lanes) {
    _mm512_mask_storeu_epi16(to, _bzhi_u32(~0u, lanes), _mm512_loadu_si512(from));
}

AVX512 static inline void widen_halves_avx512(float *to, const uint16_t *from) {
    __m512i all = _mm512_loadu_si512(from);
    widen_avx512(all, _mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1), to, to + 16);
}

AVX512 static inline void round_to_halves_avx512(uint16_t *to, const float *from) {
    _mm512_storeu_si512(to, round_avx512(_mm512_loadu_ps(from), _mm512_loadu_ps(from + 16)));
}

AVX2 static inline void widen_halves_avx2(float *to, const uint16_t *from) {
    UNROLLED for (int at = 0; at < LANES; at += 16) {
        __m256 low, high;
        widen_avx2(_mm256_loadu_si256((const void *)(from + at)), &low, &high);
        _mm256_storeu_ps(to + at, low), _mm256_storeu_ps(to + at + 8, high);
    }
}

AVX2 static inline void round_to_halves_avx2(uint16_t *to, const float *from) {
    UNROLLED for (int at = 0; at < LANES; at += 16)
        _mm256_storeu_si256((void *)(to + at),
                            round_avx2(_mm256_loadu_ps(from + at), _mm256_loadu_ps(from + at + 8)));
}
#endif

// `memcpy` may move 16 bytes at a time, and a wider load of those then stalls until they land.
INLINE void copy_lanes(void *to, const void *from, int size, enum set set) {
    typedef uint8_t __attribute__((vector_size(32), may_alias, aligned(1))) narrow;
    typedef uint8_t __attribute__((vector_size(64), may_alias, aligned(1))) wide;
    if (set == SET_PORTABLE)
        memcpy(to, from, LANES * size);
    else if (set >= SET_AVX512 && size > 1)
        _Pragma("GCC unroll 4") for (int at = 0; at < size / 2; at++)
            ((wide *)to)[at] = ((const wide *)from)[at];
    else
        _Pragma("GCC unroll 8") for (int at = 0; at < size; at++)
            ((narrow *)to)[at] = ((const narrow *)from)[at];
}

// Loads the first `lanes` elements of `size` bytes, and touches no memory after them.
INLINE void load_some(void *to, const void *from, int lanes, int size, enum set set) {
    ON_X86(if (set >= SET_AVX512 && size == 1) return load_bytes_avx512(to, from, lanes);)
    ON_X86(if (set >= SET_AVX512 && size == 2) return load_words_avx512(to, from, lanes);)
    if (lanes == LANES) {
        copy_lanes(to, from, size, set);
    } else {
        memset(to, 0, LANES * size);
        memcpy(to, from, lanes * size);
    }
}

INLINE void store_some(void *to, const void *from, int lanes, int size, enum set set) {
    ON_X86(if (set >= SET_AVX512 && size == 1) return copy_bytes_avx512(to, from, lanes);)
    ON_X86(if (set >= SET_AVX512 && size == 2) return copy_words_avx512(to, from, lanes);)
    if (lanes == LANES)
        copy_lanes(to, from, size, set);
    else
        memcpy(to, from, lanes * size);
}

// Returns where all the lanes of a pixel can be loaded from: itself, or else a copy in `spare`.
INLINE const void *loadable(const struct row *row, const uint8_t *pixel, void *spare, int size) {
    if (__builtin_expect(row->lanes == LANES || row->end - pixel >= LANES * size, 1)) return pixel;
    load_some(spare, pixel, row->lanes, size, SET_PORTABLE);
    return spare;
}

INLINE void load_lanes(const struct row *row, const uint8_t *pixel, void *restrict to, int size,
                       enum set set) {
    uint32_t spare[LANES];
    copy_lanes(to, loadable(row, pixel, spare, size), size, set);
}

INLINE void load_bytes(const struct row *row, int64_t x, uint8_t *restrict to, enum set set) {
    load_lanes(row, pixel_at(row, x), to, 1, set);
}

// Takes `zero` off each value.
INLINE void widen_bytes(const struct row *row, const uint8_t *pixel, int16_t *restrict to,
                        int16_t zero, enum set set) {
    uint8_t spare[LANES];
    const uint8_t *bytes = loadable(row, pixel, spare, 1);
    ON_X86(if (set == SET_AVX2) return bytes_to_shorts_avx2(to, bytes, zero);)
    EACH_LANE to[lane] = bytes[lane] - zero;
}

INLINE void store_bytes(const struct row *row, int64_t x, const uint8_t *from, enum set set) {
    store_some(pixel_at(row, x), from, row->lanes, 1, set);
}

// In 16-bit blocks two neighbours are interleaved: each channel has a 32-bit word for the pair.
typedef uint32_t __attribute__((may_alias, aligned(1))) pair_of_words;

INLINE void load_words(const struct row *row, int64_t x, uint16_t *restrict to, enum set set) {
    if (row->is_flat) return load_lanes(row, pixel_at(row, x), to, 2, set);
    int odd = (x + row->left) & 1;
    const pair_of_words *pair = (const pair_of_words *)pixel_at(row, x - odd);
    EACH_LANE to[lane] = pair[lane] >> 16 * odd;
}

// A pair must be stored by one thread, its even pixel first.
INLINE void store_words(const struct row *row, int64_t x, const uint16_t *restrict from,
                        enum set set) {
    if (row->is_flat) return store_some(pixel_at(row, x), from, row->lanes, 2, set);
    int odd = (x + row->left) & 1;
    pair_of_words *pair = (pair_of_words *)pixel_at(row, x - odd);
    if (odd)
        EACH_LANE pair[lane] = (pair[lane] & 0xFFFF) | (uint32_t)from[lane] << 16;
    else
        EACH_LANE pair[lane] = from[lane];
}

// `type` is FLOAT16 or FLOAT32.
INLINE void load_floats(const struct row *row, int64_t x, float *restrict to, int type,
                        enum set set) {
    if (type == FLOAT32) return load_lanes(row, pixel_at(row, x), to, 4, set);
    uint16_t halves[LANES];
    load_words(row, x, halves, set);
    ON_X86(if (set >= SET_AVX512) return widen_halves_avx512(to, halves);)
    ON_X86(if (set == SET_AVX2) return widen_halves_avx2(to, halves);)
    EACH_LANE to[lane] = widen_half(halves[lane]);
}

INLINE void store_floats(const struct row *row, int64_t x, const float *from, int type,
                         enum set set) {
    if (type == FLOAT32) return store_some(pixel_at(row, x), from, row->lanes, 4, set);
    uint16_t halves[LANES];
    ON_X86(if (set >= SET_AVX512) round_to_halves_avx512(halves, from);)
    ON_X86(if (set == SET_AVX2) round_to_halves_avx2(halves, from);)
    if (set == SET_PORTABLE) EACH_LANE halves[lane] = round_to_half(from[lane]);
    store_words(row, x, halves, set);
}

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
            two[n] = _mm256_max_ps(_mm256_set1_ps(epilogue->low), two[n] + *(__m256 *)&epilogue->bias[at]);
            two[n] = _mm256_min_ps(_mm256_set1_ps(epilogue->high), two[n]);
        }
        __m256i halves = _mm256_permute4x64_epi64(round_avx2(two[0], two[1]), 0xD8);
        _mm256_storeu_si256((__m256i *)(pair + 4 * at), _mm256_shuffle_epi8(halves, together));
    }
}

AVX512 static inline void round_pair_avx512(uint8_t *pair, const float *from, int at,
                                            const struct epilogue *epilogue) {
    __m512i together = (__m512i)(shorts32){0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                           8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512 two[] = {_mm512_loadu_ps(from + at), _mm512_loadu_ps(from + LANES + at)};
    UNROLLED for (int n = 0; epilogue && n < 2; n++) {
        two[n] = _mm512_max_ps(_mm512_set1_ps(epilogue->low), two[n] + *(__m512 *)&epilogue->bias[at]);
        two[n] = _mm512_min_ps(_mm512_set1_ps(epilogue->high), two[n]);
    }
    __m512i halves = round_avx512(two[0], two[1]);
    _mm512_storeu_si512(pair + 4 * at, _mm512_permutexvar_epi16(together, halves));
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
        if (set >= SET_AVX512) widen_pair_avx512(pair + 4 * at, even + at, odd + at);
        else widen_pair_avx2(pair + 4 * at, even + at, odd + at);
    }
}

INLINE void round_pair(uint8_t *pair, const float *from, int is_deep, const struct epilogue *epilogue,
                       enum set set) {
    UNROLLED for (int at = 0; at < LANES; at += 16) {
        // Zeros keep whatever reads whole blocks on its fast path.
        if (at && !is_deep) memset(pair + 4 * at, 0, 4 * 16);
        else if (set >= SET_AVX512) round_pair_avx512(pair, from, at, epilogue);
        else round_pair_avx2(pair, from, at, epilogue);
    }
}
#endif

// A NaN passes through.
INLINE float clamp_float(float value, float low, float high) {
    value = low > value ? low : value;
    return high < value ? high : value;
}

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

INLINE void store_float_run(const struct row *given, int64_t x, int64_t end, float *from,
                            int64_t channels, const struct epilogue *epilogue, int type, enum set set) {
    const struct row own = *given, *row = &own;
    ON_X86(if (begins_pair(row, x, end, type, set)) EACH_PAIR_OF_PIXELS(
        row, x, end, round_pair(pair, from, channels > 16, epilogue, set), from += 2 * LANES);)
    for (; x < end; x++, from += LANES) {
        if (epilogue)
            EACH_LANE from[lane] =
                clamp_float(from[lane] + epilogue->bias[lane], epilogue->low, epilogue->high);
        store_floats(row, x, from, type, set);
    }
}

// `type` is UINT8 or INT16. Takes `zero` off each value.
INLINE void load_shorts(const struct row *row, int64_t x, int16_t *restrict to, int16_t zero,
                        int type, enum set set) {
    if (type == UINT8) return widen_bytes(row, pixel_at(row, x), to, zero, set);
    load_words(row, x, (uint16_t *)to, set);
    EACH_LANE to[lane] -= zero;
}

INLINE void store_shorts(const struct row *row, int64_t x, const int16_t *from, int type,
                         enum set set) {
    if (type == INT16) return store_words(row, x, (const uint16_t *)from, set);
    uint8_t bytes[LANES];
    EACH_LANE bytes[lane] = from[lane];
    store_bytes(row, x, bytes, set);
}

// `type` is UINT8, INT16 or INT32.
INLINE void load_ints(const struct row *row, int64_t x, int32_t *restrict to, int type,
                      enum set set) {
    if (type == INT32) return load_lanes(row, pixel_at(row, x), to, 4, set);
#if defined(__x86_64__)
    uint8_t spare[LANES];
    if (type == UINT8 && set >= SET_AVX512)
        return bytes_to_ints_avx512(to, loadable(row, pixel_at(row, x), spare, 1));
    if (type == UINT8 && set == SET_AVX2)
        return bytes_to_ints_avx2(to, loadable(row, pixel_at(row, x), spare, 1));
#endif
    int16_t shorts[LANES];
    load_shorts(row, x, shorts, 0, type, set);
    EACH_LANE to[lane] = shorts[lane];
}

INLINE void store_ints(const struct row *row, int64_t x, const int32_t *from, int type,
                       enum set set) {
    if (type == INT32) return store_some(pixel_at(row, x), from, row->lanes, 4, set);
    int16_t shorts[LANES];
    EACH_LANE shorts[lane] = from[lane];
    store_shorts(row, x, shorts, type, set);
}

// `sum / count` with ties away from zero, given `inverse = 1.0 / count`.
INLINE int32_t rounded_quotient(int32_t sum, int64_t count, double inverse) {
    int32_t size = ((sum < 0 ? -sum : sum) + ((double)(count / 2) + 0.5)) * inverse;
    return sum < 0 ? -size : size;
}
