// Copies a patch: nested loops in which the source and the target are both evenly spaced.
// It reads and writes no byte but those of its elements.
#pragma once

#include "kernel.h"

#define MOST_SPANS 41
#define INNER_SPANS 3

struct span {
    int64_t count, from, to;
};

// Keeps spans in the order of the target, fastest first.
INLINE void insert_span(struct span *spans, int at, struct span span) {
    for (; at && spans[at - 1].to > span.to; at--) spans[at] = spans[at - 1];
    spans[at] = span;
}

INLINE void swap_spans(struct span *a, struct span *b) {
    struct span kept = *a;
    *a = *b, *b = kept;
}

#define ALONG(span) for (int64_t left = (span).count; left--; from += (span).from, to += (span).to)
#define NESTED(span, ...)                          \
    {                                              \
        const char *outer_from = from;             \
        char *outer_to = to;                       \
        ALONG(span) { __VA_ARGS__; }               \
        from = outer_from, to = outer_to;          \
    }

// Two moves of a fixed width, which overlap, cover any length up to twice that width.
#define BOTH_ENDS(width) \
    memcpy(to, from, width), memcpy(to + bytes - width, from + bytes - width, width)

typedef char bytes32 __attribute__((vector_size(32), aligned(1), may_alias));

INLINE void copy_long(char *to, const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes - 32; at += 32) {
        *(bytes32 *)(to + at) = *(const bytes32 *)(from + at);
        __asm__("");  // Or the compiler would make this loop a call.
    }
    *(bytes32 *)(to + bytes - 32) = *(const bytes32 *)(from + bytes - 32);
}

INLINE void copy_elements(char *to, const char *from, int64_t bytes, struct span a, struct span b,
                          struct span c) {
#define EACH(...)                                                                     \
    NESTED(c, NESTED(b, _Pragma("GCC unroll 4") for (int64_t i = 0; i < a.count; i++) { \
        const char *row_from = from, *from = row_from + i * a.from;                   \
        char *row_to = to, *to = row_to + i * a.to;                                   \
        __VA_ARGS__;                                                                  \
    }))
    if (bytes == 32) EACH(copy_long(to, from, 32))
    else if (bytes > 512) EACH(memcpy(to, from, bytes))
    else if (bytes > 32) EACH(copy_long(to, from, bytes))
    else if (bytes >= 16) EACH(BOTH_ENDS(16))
    else if (bytes >= 8) EACH(BOTH_ENDS(8))
    else if (bytes > 4) EACH(BOTH_ENDS(4))
    else if (bytes == 4) EACH(memcpy(to, from, 4))
    else if (bytes == 3) EACH(BOTH_ENDS(2))
    else if (bytes == 2) EACH(memcpy(to, from, 2))
    else EACH(*to = *from)
#undef EACH
}

#if defined(__x86_64__)
// Whole steps of `width`, of which the last overlaps the one before. `count` is at least `width`.
#define COVERING(i, count, width)                 \
    for (int64_t i = 0, next = 0; next < (count); \
         next = i + (width), i = MIN(next, (count) - (width)))

INLINE __m128i load_8(const char *from) { return _mm_loadl_epi64((const __m128i *)from); }
INLINE __m128i load_16(const char *from) { return _mm_loadu_si128((const __m128i *)from); }
INLINE void store_8(char *to, __m128i value) { _mm_storel_epi64((__m128i *)to, value); }
INLINE void store_16(char *to, __m128i value) { _mm_storeu_si128((__m128i *)to, value); }

INLINE __m128i zip_low(__m128i a, __m128i b, int size) {
    return size == 1 ? _mm_unpacklo_epi8(a, b)
                     : size == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
}

INLINE __m128i zip_high(__m128i a, __m128i b, int size) {
    return size == 1 ? _mm_unpackhi_epi8(a, b)
                     : size == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
}

// Interleaves two lines of `bytes`, which are `apart`.
INLINE void zip(char *to, const char *from, int64_t apart, int64_t bytes, int size) {
    if (bytes < 16) {
        COVERING(i, bytes, 8)
            store_16(to + 2 * i, zip_low(load_8(from + i), load_8(from + apart + i), size));
        return;
    }
    COVERING(i, bytes, 16) {
        __m128i a = load_16(from + i), b = load_16(from + apart + i);
        store_16(to + 2 * i, zip_low(a, b, size));
        store_16(to + 2 * i + 16, zip_high(a, b, size));
    }
}

// Fills `bytes` with every other element. The second load ends on the last one that is wanted.
INLINE void take_alternate(char *to, const char *from, int64_t bytes, int size) {
    COVERING(i, bytes, 16) {
        __m128i a = load_16(from + 2 * i), b = load_16(from + 2 * i + 16 - size);
        store_16(to + i, size == 1 ? _mm_packus_epi16(_mm_and_si128(a, _mm_set1_epi16(255)),
                                                      _mm_srli_epi16(b, 8))
                                   : _mm_packs_epi32(_mm_srai_epi32(_mm_slli_epi32(a, 16), 16),
                                                     _mm_srai_epi32(b, 16)));
    }
}

// Transposes a square of 8 x 8 elements, or of 4 x 4 words.
INLINE void transpose_square(char *to, int64_t to_step, const char *from, int64_t from_step,
                             int size) {
    __m128i lines[8], mixed[8];
    int count = size == 2 ? 8 : 4;
    for (int i = 0; i < count; i++, from += from_step)
        lines[i] = size > 1 ? load_16(from)
                            : zip_low(load_8(from), load_8(from + 4 * from_step), 1);
    for (int round = 1; round < count; round *= 2) {
        for (int i = 0; i < count / 2; i++) {
            mixed[2 * i] = zip_low(lines[i], lines[i + count / 2], size);
            mixed[2 * i + 1] = zip_high(lines[i], lines[i + count / 2], size);
        }
        for (int i = 0; i < count; i++) lines[i] = mixed[i];
    }
    for (int i = 0; i < count; i++) {
        if (size > 1) store_16(to + i * to_step, lines[i]);
        else {
            store_8(to + 2 * i * to_step, lines[i]);
            store_8(to + (2 * i + 1) * to_step, _mm_unpackhi_epi64(lines[i], lines[i]));
        }
    }
}

// `a` is contiguous in the target. Returns 0 if no vector code suits the spans.
INLINE int shuffle_elements(char *to, const char *from, int size, struct span a, struct span b,
                            struct span c) {
    int side = size == 4 ? 4 : 8;
    if (a.from == 2 * size && size < 4 && a.count * size >= 16)
        NESTED(c, NESTED(b, take_alternate(to, from, a.count * size, size)))
    else if (b.from == size && a.count == 2 && b.to == 2 * size && b.count * size >= 8)
        NESTED(c, zip(to, from, a.from, b.count * size, size))
    else if (b.from == size && a.count >= side && b.count >= side)
        NESTED(c, COVERING(j, b.count, side) COVERING(i, a.count, side) transpose_square(
                      to + j * b.to + i * size, b.to, from + i * a.from + j * size, a.from, size))
    else return 0;
    return 1;
}
#else
INLINE int shuffle_elements(char *to, const char *from, int size, struct span a, struct span b,
                            struct span c) {
    return 0;
}
#endif

INLINE void fill(char *to, const char *from, int64_t count, int size) {
    char value[4];
    memcpy(value, from, size);
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, value, size);
}

// Interleaves lines: a picture's three planes into its pixels, or four rows of bytes into the words
// of weights. Compilers vectorize it.
#define ZIP_LINES(type)                                                                     \
    {                                                                                       \
        typedef type __attribute__((may_alias, aligned(1))) any;                            \
        _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++)                            \
            UNROLLED for (int k = 0; k < lines; k++)                                        \
                ((any *)to)[lines * i + k] = ((const any *)(from + k * apart))[i];          \
    }

INLINE void zip_lines(char *to, const char *from, int64_t apart, int64_t count, int size,
                      int lines) {
    if (size == 1) ZIP_LINES(uint8_t)
    if (size == 2) ZIP_LINES(uint16_t)
    if (size == 4) ZIP_LINES(uint32_t)
}

INLINE int copy_small(char *to, const char *from, int size, const struct span *s) {
    struct span a = s[0], b = s[1], c = s[2];
    int64_t lines = b.from == size && b.to == a.count * size ? a.count : 0;
    if (lines == 3) NESTED(c, zip_lines(to, from, a.from, b.count, size, 3))
    else if (lines == 4 && size == 1) NESTED(c, zip_lines(to, from, a.from, b.count, 1, 4))
    else if (a.from || a.count < 8) return shuffle_elements(to, from, size, a, b, c);
    else NESTED(c, NESTED(b, fill(to, from, a.count, size)))
    return 1;
}

INLINE void copy_inner(char *to, const char *from, int64_t bytes, const struct span *s) {
    if (s[0].to == bytes) {
        if (bytes == 1 && copy_small(to, from, 1, s)) return;
        if (bytes == 2 && copy_small(to, from, 2, s)) return;
        if (bytes == 4 && copy_small(to, from, 4, s)) return;
    }
    struct span a = s[0], b = s[1], c = s[2];
    if (a.count < 4 && b.count > a.count) swap_spans(&a, &b);
    if (a.count < 4 && c.count > a.count) swap_spans(&a, &c);
    copy_elements(to, from, bytes, a, b, c);
}

// `spans` has room for INNER_SPANS more than `rank`.
INLINE void copy_patch(char *to, const char *from, int64_t bytes, struct span *spans, int rank) {
    int kept = 0;
    for (int i = 0; i < rank; i++) {
        struct span span = spans[i], *last = &spans[MAX(kept - 1, 0)];
        if (!kept && span.from == bytes && span.to == bytes) bytes *= span.count;
        else if (kept && span.from == last->from * last->count && span.to == last->to * last->count)
            last->count *= span.count;
        else spans[kept++] = span;
    }
    for (int i = 2; i < kept; i++)  // A transpose works on what is contiguous on either side.
        if (spans[i].from == bytes) swap_spans(&spans[1], &spans[i]);
    int64_t done[MOST_SPANS];
    for (int i = INNER_SPANS; i < kept; i++) done[i] = 0;
    for (int i = 0; i < INNER_SPANS; i++) spans[kept + i] = (struct span){1, 0, 0};
    for (;;) {
        copy_inner(to, from, bytes, spans);
        int i = INNER_SPANS;
        for (; i < kept && ++done[i] == spans[i].count; done[i++] = 0) {
            from -= (spans[i].count - 1) * spans[i].from;
            to -= (spans[i].count - 1) * spans[i].to;
        }
        if (i >= kept) return;
        from += spans[i].from, to += spans[i].to;
    }
}
