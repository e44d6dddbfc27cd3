// Products on Intel's matrix unit. A tile holds 16 rows of 16 words: 16 steps of 16 evenly spaced
// pixels, the same steps of 16 channels' weights, or the sums that those make.
//
// The unit has no fp16. A half is exactly the sum of two bfloat16s, which share a word; two
// products, one with the weights' words swapped, give all four terms. So products stay exact.
#pragma once

#include "conv.h"

#if HAS_AMX
#define TILE 16
#define MOST_TILES (3 * MOST_PIXELS / TILE) // Their sums run on into a plan's `totals`.
#define CHUNKS_AT_ONCE 8

// Where a patch's pixels lie. Its rows are `width` sums apart, with some that are not wanted.
struct tiling {
    const uint8_t *starts[MOST_TILES];
    int64_t count, stride, width;
};

// Up to 16 steps whose words are neighbours. Any further rows of its weights are zeros.
struct chunk {
    int64_t offset;
    const uint8_t *weights;
};

INLINE void start_amx(void) {
    static const struct {
        uint8_t palette[16];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } ALIGNED shapes = {{1}, {[0 ... 7] = 64}, {[0 ... 7] = TILE}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void stop_amx(void) { __asm__ volatile("tilerelease"); }

// Tiles run on from row to row through the staged pixels, or each row has its own: the fewer.
INLINE void lay_tiles(struct tiling *t, struct patch patch, const uint8_t *staged, int64_t stride,
                      int64_t row_stride) {
    int64_t across = (patch.width + TILE - 1) / TILE, width = row_stride / stride;
    int64_t running = ((patch.height - 1) * width + patch.width + TILE - 1) / TILE;
    int runs_on = row_stride % stride == 0 && running <= across * patch.height;
    t->count = runs_on ? running : across * patch.height;
    t->stride = stride, t->width = runs_on ? width : across * TILE;
    for (int64_t n = 0; n < t->count; n++)
        t->starts[n] = staged + (runs_on ? n * TILE * stride
                                         : n / across * row_stride + n % across * TILE * stride);
}

AVX512 INLINE __m512i split_avx512(__m512 reals) {
    __m512i upper = _mm512_set1_epi32(0xFFFF0000), high = (__m512i)reals & upper;
    return high | _mm512_srli_epi32((__m512i)(reals - (__m512)high), 16);
}

// A short chunk reads on into whatever follows, so no NaN or infinity may be left there.
AVX512 static inline void split_staged(uint8_t *staged, int64_t bytes) {
    for (__m512 *at = (__m512 *)staged; (uint8_t *)at < staged + bytes + sizeof *at; at++)
        *at = (__m512)_mm512_maskz_mov_epi32(~_mm512_fpclass_ps_mask(*at, 0x99), split_avx512(*at));
}

// Makes a chunk's weights, and the swapped ones after them.
AVX512 INLINE void split_weights(const uint8_t *from, int64_t steps, int are_halves, words *to) {
    for (int64_t step = 0; step < steps; step++) {
        words reals;
        if (are_halves) widen_halves_avx512(reals.floats, (const uint16_t *)from + step * LANES);
        else copy_lanes(&reals, from + step * sizeof reals, 4, SET_AVX512);
        UNROLLED for (int v = 0; v < 2; v++) {
            __m512i split = split_avx512(_mm512_load_ps(reals.floats + 16 * v));
            _mm512_store_si512(to[step].ints + 16 * v, split);
            _mm512_store_si512(to[TILE + step].ints + 16 * v, _mm512_rol_epi32(split, 16));
        }
    }
    if (steps == TILE) return;
    memset(to + steps, 0, (TILE - steps) * sizeof *to);
    memset(to + TILE + steps, 0, (TILE - steps) * sizeof *to);
}

#define MOVE_TILE(text, address, stride) \
    __asm__ volatile(text : : "r"(address), "r"((int64_t)(stride)) : "memory")
#define LOAD_TILE(tile, from, stride) MOVE_TILE("tileloadd (%0,%1), %%tmm" #tile, from, stride)
#define STREAM_TILE(tile, from, stride) MOVE_TILE("tileloaddt1 (%0,%1), %%tmm" #tile, from, stride)
#define STORE_SUMS(tile, to) MOVE_TILE("tilestored %%tmm" #tile ", (%0,%1)", to, sizeof(words))
#define BEGIN_SUMS(tile, from)                              \
    ({ if (accumulates) LOAD_TILE(tile, from, sizeof(words)); \
       else __asm__ volatile("tilezero %tmm" #tile); })
#define ADD_PRODUCTS(sums, a, b)                                                         \
    ({ if (kind == QUADS) __asm__ volatile("tdpbusd %tmm" #b ", %tmm" #a ", %tmm" #sums); \
       else __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sums); })

// Tiles 0 to 3 hold the sums of two tiles of pixels, 4 and 5, by two of weights, 6 and 7.
INLINE void multiply_tiles(const struct tiling *t, struct product *p, const struct chunk *chunks,
                           int64_t count, int accumulates, int64_t pace, enum arithmetic kind) {
    int is_wide = p->lanes > TILE;
    int64_t stride = t->stride;
    for (int64_t n = 0; n < t->count; n += 2) {
        int is_tall = n + 1 < t->count;
        int32_t *upper = p->sums[n * TILE].ints, *lower = upper + TILE * LANES;
        BEGIN_SUMS(0, upper);
        if (is_wide) BEGIN_SUMS(1, upper + TILE);
        if (is_tall) BEGIN_SUMS(2, lower);
        if (is_tall && is_wide) BEGIN_SUMS(3, lower + TILE);
        for (const struct chunk *chunk = chunks; chunk < chunks + count; chunk++) {
            UNROLLED for (int is_swapped = 0; is_swapped <= (kind != QUADS); is_swapped++) {
                const uint8_t *weights = chunk->weights + is_swapped * TILE * sizeof(words);
                if (!is_swapped) STREAM_TILE(4, t->starts[n] + chunk->offset, stride);
                LOAD_TILE(6, weights, sizeof(words));
                ADD_PRODUCTS(0, 4, 6);
                if (is_tall && !is_swapped)
                    STREAM_TILE(5, t->starts[n + 1] + chunk->offset, stride);
                if (is_tall) ADD_PRODUCTS(2, 5, 6);
                if (is_wide) LOAD_TILE(7, weights + 64, sizeof(words));
                if (is_wide) ADD_PRODUCTS(1, 4, 7);
                if (is_tall && is_wide) ADD_PRODUCTS(3, 5, 7);
            }
            fetch_streams(&p->next, pace);
        }
        STORE_SUMS(0, upper);
        if (is_tall) STORE_SUMS(2, lower);
        if (is_wide) STORE_SUMS(1, upper + TILE);
        if (is_tall && is_wide) STORE_SUMS(3, lower + TILE);
    }
}

// As `multiply`, but a panel may hold halves. `spare` has room for CHUNKS_AT_ONCE chunks' weights.
AVX512 static inline void multiply_amx(const struct tiling *t, struct product *p, words *spare,
                                       int are_halves, enum arithmetic kind) {
    int64_t turns = (p->steps + TILE - 1) / TILE * ((t->count + 1) / 2);
    int64_t pace = pace_of(&p->next, turns, 4);
    for (int64_t step = 0; step < p->steps;) {
        struct chunk chunks[CHUNKS_AT_ONCE];
        int accumulates = p->accumulates || step;
        int64_t count = 0;
        for (int64_t steps; count < CHUNKS_AT_ONCE && step < p->steps; count++, step += steps) {
            const int64_t *offsets = p->offsets + step;
            steps = MIN(p->steps - step, TILE);
            while (offsets[steps - 1] != *offsets + 4 * (steps - 1)) steps--;
            const uint8_t *from = p->panel + step * (sizeof(words) >> are_halves);
            words *own = spare + count * 2 * TILE;
            chunks[count] = (struct chunk){*offsets, (const uint8_t *)own};
            if (kind != QUADS) split_weights(from, steps, are_halves, own);
            else if (steps == TILE) chunks[count].weights = from;
            else
                for (int64_t at = 0; at < 2 * TILE; at++)
                    ((__m512i *)own)[at] =
                        _mm512_maskz_loadu_epi32(-(at < 2 * steps), from + 64 * at);
        }
        multiply_tiles(t, p, chunks, count, accumulates, pace, kind);
    }
}

// Closes the gaps between the rows of sums.
INLINE void gather_sums(const struct tiling *t, struct patch patch, words *sums) {
    for (int64_t y = 1; t->width > patch.width && y < patch.height; y++)
        for (int64_t x = 0; x < patch.width; x++)
            copy_lanes(&sums[y * patch.width + x], &sums[y * t->width + x], 4, SET_AVX512);
}
#endif
