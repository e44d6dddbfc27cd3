// The inner loops of every product with weights.
//
// Operands come in 32-bit words: four bytes, two 16-bit integers or one float. A step multiplies
// one word of a pixel by a row of the "panel", which has a word for each of 32 output channels.
#pragma once

#include "pixels.h"
#include "prefetch.h"

// What a word holds. AVX2's own byte product saturates, so only VNNI takes QUADS.
enum arithmetic { QUADS, PAIRS, FLOATS, ROUNDED_FLOATS };

typedef union {
    int32_t ints[LANES];
    float floats[LANES];
    int16_t shorts[2 * LANES];
} ALIGNED words;

struct product {
    const uint8_t *const *pixels;
    const int64_t *offsets; // Where each step's word lies, from a pixel.
    const uint8_t *panel;
    words *sums; // A row for each pixel.
    int64_t pixel_count, steps, lanes, accumulates;
    int64_t has_fours;   // Whether each four steps take neighbouring words.
    struct streams next; // This product's share of the next load, to be fetched meanwhile.
};

typedef int32_t __attribute__((may_alias, aligned(1))) any_word;

// Or the compiler steps a variable of its own for each element, and keeps them all on the stack.
#define FORGET_ORIGIN(pointer) __asm__("" : "+r"(pointer))

#define MULTIPLY_STEP(vector, step, load, offset)                                                  \
    UNROLLED for (int v = 0; v < vectors; v++) weights[v] = load(vector, v);                       \
    UNROLLED for (int i = 0; i < count; i++) {                                                     \
        vector word = (vector){0} + *(const any_word *)(pixels[i] + (offset));                     \
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = step(sums[i][v], word, weights[v]); \
    }                                                                                              \
    row++;

// Sums `count` pixels from `first` on, by `vectors` vectors from `at` on, in registers.
// `load` gives a vector of weights from `row` of the panel. The sums are stored if `are_right`.
#define MULTIPLY_TILE(vector, step, load, are_right, PIXELS, VECTORS)                              \
    typedef vector __attribute__((may_alias, aligned(1))) stored;                                  \
    enum { ROW = sizeof(words) / sizeof(vector) };                                                 \
    const uint8_t *pixels[PIXELS], *const *listed = p->pixels + first;                             \
    stored *panel = (stored *)p->panel + at, *out = (stored *)&p->sums[first] + at;                \
    vector sums[PIXELS][2 * VECTORS], weights[2 * VECTORS];                                        \
    FORGET_ORIGIN(listed);                                                                         \
    FORGET_ORIGIN(out);                                                                            \
    UNROLLED for (int i = 0; i < count; i++) {                                                     \
        pixels[i] = listed[i];                                                                     \
        UNROLLED for (int v = 0; v < vectors; v++)                                                 \
            sums[i][v] = p->accumulates ? (vector)out[i * ROW + v] : (vector){0};                  \
    }                                                                                              \
    const int64_t *offset = p->offsets, *end = offset + p->steps;                                  \
    int64_t row = 0;                                                                               \
    if (sizeof(vector) > 16 && count == PIXELS && p->has_fours)                                    \
        for (const int64_t *last = end - 4; offset <= last; offset += 4) {                         \
            int64_t first_word = *offset;                                                          \
            UNROLLED for (int k = 0; k < 4; k++) {                                                 \
                FORGET_ORIGIN(first_word);                                                         \
                MULTIPLY_STEP(vector, step, load, first_word + 4 * k)                              \
            }                                                                                      \
        }                                                                                          \
    for (; offset < end; offset++) { MULTIPLY_STEP(vector, step, load, *offset) }                  \
    if (are_right)                                                                                 \
        UNROLLED for (int i = 0; i < count; i++)                                                   \
            UNROLLED for (int v = 0; v < vectors; v++) out[i * ROW + v] = sums[i][v];

#define FROM_PANEL(vector, v) panel[row * ROW + v]

// Defines `name(product, first)`, for the pixels from `first` on, in tiles of PIXELS x VECTORS.
// Fewer pixels take more vectors, so that no product waits for the one before.
#define MULTIPLY(name, target, vector, step, PIXELS, VECTORS)                                      \
    target INLINE void name##_tile(const struct product *p, int64_t first, int64_t at,             \
                                   const int count, const int vectors) {                           \
        MULTIPLY_TILE(vector, step, FROM_PANEL, 1, PIXELS, VECTORS)                                \
    }                                                                                              \
    target INLINE void name##_pixels(const struct product *p, int64_t first, const int count) {    \
        int64_t at = 0, needed = (p->lanes * 4 + sizeof(vector) - 1) / sizeof(vector);             \
        const int most = sizeof(vector) == 32 && count <= 2 ? 2 * VECTORS : VECTORS;               \
        for (; needed - at > most / 2; at += most) name##_tile(p, first, at, count, most);         \
        if (at < needed) name##_tile(p, first, at, count, most / 2);                               \
    }                                                                                              \
    target __attribute__((noinline)) static void name(const struct product *all, int64_t first) {  \
        const struct product own = *all, *p = &own; /* A copy, which no store can alias. */        \
        int64_t count = p->pixel_count;                                                            \
        struct streams next = p->next;                                                             \
        int64_t pace = pace_of(&next, MAX((count - first) / PIXELS, 1), 8);                        \
        for (; count - first >= PIXELS; first += PIXELS)                                           \
            fetch_streams(&next, pace), name##_pixels(p, first, PIXELS);                           \
        if (PIXELS > 4 && count - first >= 4) name##_pixels(p, first, MIN(4, PIXELS)), first += 4; \
        if (count - first >= 2) name##_pixels(p, first, 2), first += 2;                            \
        if (count > first) name##_pixels(p, first, 1);                                             \
    }

typedef int32_t ints4 __attribute__((vector_size(16)));
typedef float floats4 __attribute__((vector_size(16)));

INLINE ints4 add_pairs(ints4 sum, ints4 a, ints4 b) {
#if defined(__x86_64__) // Every such processor has SSE2.
    sum += (ints4)_mm_madd_epi16((__m128i)a, (__m128i)b);
    __asm__("" : "+x"(sum)); // Or the compiler does all products first, and runs out of registers.
    return sum;
#else
    return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE ints4 add_floats(ints4 sum, ints4 a, ints4 b) {
    return (ints4)((floats4)sum + (floats4)a * (floats4)b);
}

// The GPU's running sums are IEEE's halves, which overflow.
INLINE ints4 add_rounded(ints4 sum, ints4 a, ints4 b) {
    floats4 exact = (floats4)add_floats(sum, a, b);
    for (int lane = 0; lane < 4; lane++) {
        float sum = exact[lane];
        exact[lane] = fabsf(sum) < 65520 ? widen_half(round_to_half(sum)) : sum * INFINITY;
    }
    return (ints4)exact;
}

MULTIPLY(pairs_portable, , ints4, add_pairs, 3, 4)
MULTIPLY(floats_portable, , ints4, add_floats, 3, 4)
MULTIPLY(rounded_portable, , ints4, add_rounded, 2, 2)

#if defined(__x86_64__)
typedef int32_t ints8 __attribute__((vector_size(32)));
typedef int32_t ints16 __attribute__((vector_size(64)));

AVX2 INLINE ints8 add_pairs_avx2(ints8 sum, ints8 a, ints8 b) {
    ints8 product; // Assembly, for the reason given in `add_pairs`.
    __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(a), "x"(b));
    return sum;
}

AVX2 INLINE ints8 add_floats_avx2(ints8 sum, ints8 a, ints8 b) {
    __asm__("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

AVX2 INLINE ints8 add_rounded_avx2(ints8 sum, ints8 a, ints8 b) {
    return (ints8)_mm256_cvtph_ps(_mm256_cvtps_ph((__m256)add_floats_avx2(sum, a, b), 0));
}

// `a` is unsigned, and `b` signed.
AVX512 INLINE ints16 add_quads_vnni(ints16 sum, ints16 a, ints16 b) {
    VNNI(vpdpbusd, sum, a, b);
    return sum;
}

#if HAS_AVX_VNNI
AVX2 INLINE ints8 add_quads_avxvnni(ints8 sum, ints8 a, ints8 b) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

MULTIPLY(quads_avxvnni, AVX2, ints8, add_quads_avxvnni, 6, 2)
#endif

AVX512 INLINE ints16 add_pairs_avx512(ints16 sum, ints16 a, ints16 b) {
    ADD_PAIR_PRODUCTS(sum, a, b, SET_AVX512);
    return sum;
}

AVX512 INLINE ints16 add_pairs_vnni(ints16 sum, ints16 a, ints16 b) {
    ADD_PAIR_PRODUCTS(sum, a, b, SET_VNNI);
    return sum;
}

AVX512 INLINE ints16 add_floats_avx512(ints16 sum, ints16 a, ints16 b) {
    ACCUMULATE(vfmadd231ps, sum, a, b);
    return sum;
}

MULTIPLY(pairs_avx2, AVX2, ints8, add_pairs_avx2, 6, 2)
MULTIPLY(floats_avx2, AVX2, ints8, add_floats_avx2, 6, 2)
MULTIPLY(rounded_avx2, AVX2, ints8, add_rounded_avx2, 6, 2)
MULTIPLY(quads_vnni, AVX512, ints16, add_quads_vnni, 8, 2)
MULTIPLY(pairs_vnni, AVX512, ints16, add_pairs_vnni, 8, 2)
MULTIPLY(pairs_avx512, AVX512, ints16, add_pairs_avx512, 8, 2)
MULTIPLY(floats_avx512, AVX512, ints16, add_floats_avx512, 8, 2)
#endif

INLINE void multiply(const struct product *p, int64_t first, enum arithmetic kind, enum set set) {
#if defined(__x86_64__)
    ON_AVX_VNNI(if (kind == QUADS && set == SET_AVX2) return quads_avxvnni(p, first);)
    if (kind == QUADS) return quads_vnni(p, first);
    if (kind == PAIRS && set == SET_VNNI) return pairs_vnni(p, first);
    if (kind == ROUNDED_FLOATS && set != SET_PORTABLE) return rounded_avx2(p, first);
    if (set >= SET_AVX512) return kind == PAIRS ? pairs_avx512(p, first) : floats_avx512(p, first);
    if (set == SET_AVX2) return kind == PAIRS ? pairs_avx2(p, first) : floats_avx2(p, first);
#endif
    if (kind == ROUNDED_FLOATS) return rounded_portable(p, first);
    return kind == PAIRS ? pairs_portable(p, first) : floats_portable(p, first);
}
