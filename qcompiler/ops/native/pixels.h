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

// Fetches what lies a row of a block below `pixel`. The host itself foresees only longer runs.
INLINE void fetch_below(const uint8_t *pixel) {
    __builtin_prefetch((const void *)((uintptr_t)pixel + 256));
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

AVX512 static inline void bytes_to_shorts_avx512(int16_t *to, const uint8_t *from, int16_t zero) {
    __m512i shorts = _mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)from));
    _mm512_storeu_si512(to, _mm512_sub_epi16(shorts, _mm512_set1_epi16(zero)));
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

AVX512 static inline void ints_to_bytes_avx512(uint8_t *to, const int32_t *from, int lanes) {
    __m128i low = _mm512_cvtepi32_epi8(_mm512_loadu_si512(from));
    __m128i high = _mm512_cvtepi32_epi8(_mm512_loadu_si512(from + 16));
    _mm256_mask_storeu_epi8(to, _bzhi_u32(~0u, lanes), _mm256_set_m128i(high, low));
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
    ON_X86(if (set >= SET_AVX512) return bytes_to_shorts_avx512(to, bytes, zero);)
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

INLINE void widen_lanes(float *restrict to, const uint16_t *restrict halves, enum set set) {
    ON_X86(if (set >= SET_AVX512) return widen_halves_avx512(to, halves);)
    ON_X86(if (set == SET_AVX2) return widen_halves_avx2(to, halves);)
    EACH_LANE to[lane] = widen_half(halves[lane]);
}

INLINE void round_lanes(uint16_t *restrict to, const float *restrict from, enum set set) {
    ON_X86(if (set >= SET_AVX512) return round_to_halves_avx512(to, from);)
    ON_X86(if (set == SET_AVX2) return round_to_halves_avx2(to, from);)
    EACH_LANE to[lane] = round_to_half(from[lane]);
}

// `type` is FLOAT16 or FLOAT32.
INLINE void load_floats(const struct row *row, int64_t x, float *restrict to, int type,
                        enum set set) {
    if (type == FLOAT32) return load_lanes(row, pixel_at(row, x), to, 4, set);
    uint16_t halves[LANES];
    load_words(row, x, halves, set);
    widen_lanes(to, halves, set);
}

INLINE void store_floats(const struct row *row, int64_t x, const float *from, int type,
                         enum set set) {
    if (type == FLOAT32) return store_some(pixel_at(row, x), from, row->lanes, 4, set);
    uint16_t halves[LANES];
    round_lanes(halves, from, set);
    store_words(row, x, halves, set);
}

// These take the whole groups of a flat pixel of halves, and return their channels: else 0.
INLINE int64_t load_flat_groups(const struct row *row, int64_t x, float *to, int64_t channels,
                                int type, enum set set) {
    if (type != FLOAT16 || !row->is_flat) return 0;
    const uint16_t *from = (const uint16_t *)pixel_at(row, x);
    for (int64_t c = 0; c + LANES <= channels; c += LANES) widen_lanes(to + c, from + c, set);
    return channels / LANES * LANES;
}

INLINE int64_t store_flat_groups(const struct row *row, int64_t x, const float *from,
                                 int64_t channels, int type, enum set set) {
    if (type != FLOAT16 || !row->is_flat) return 0;
    uint16_t *to = (uint16_t *)pixel_at(row, x);
    for (int64_t c = 0; c + LANES <= channels; c += LANES) round_lanes(to + c, from + c, set);
    return channels / LANES * LANES;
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
    ON_X86(if (type == UINT8 && set >= SET_AVX512)
               return ints_to_bytes_avx512(pixel_at(row, x), from, row->lanes);)
    int16_t shorts[LANES];
    EACH_LANE shorts[lane] = from[lane];
    store_shorts(row, x, shorts, type, set);
}

// A NaN passes through.
INLINE float clamp_float(float value, float low, float high) {
    value = low > value ? low : value;
    return high < value ? high : value;
}

// `sum / count` with ties away from zero, given `inverse = 1.0 / count`.
INLINE int32_t rounded_quotient(int32_t sum, int64_t count, double inverse) {
    int32_t size = ((sum < 0 ? -sum : sum) + ((double)(count / 2) + 0.5)) * inverse;
    return sum < 0 ? -size : size;
}
