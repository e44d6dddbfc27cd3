// Depthwise convolutions. `depthwise.py` has the twin.
#include "requantize.h"
#include "sliding.h"

// With no more taps than this, sums of 16-bit activations fit in 32 bits.
#define MAX_TAPS 510
#define TILE_PIXELS 7 // The widths of most networks are multiples of this.
#define HELD_PIXELS (8 * TILE_PIXELS)

struct depthwise {
    struct sliding sliding;
    struct image filter; // One row, with a pixel for each tap.
    int64_t filter_zero;
    const void *per_channel; // The scaling table, or for floats a float32 bias.
    int64_t output_zero;
    double low, high;
};

// One group of channels.
struct weights {
    union {
        int16_t shorts[MAX_TAPS + 1][LANES];
        float floats[MAX_TAPS + 1][LANES];
    } ALIGNED;
    union {
        struct wide_scaling table;
        float bias[LANES];
    } ALIGNED;
    union {
        struct scaler scaler;
        ON_X86(struct shortcut_avx2 by_avx2[4]; struct shortcut_avx512 by_avx512[2];)
    };
    struct output_range range;
    int rounds_once;
    const uint8_t *taps[MAX_TAPS + 1]; // What each tap reads for the strip's first result.
    int64_t count, lanes;
    float results[HELD_PIXELS][LANES] ALIGNED, low, high; // The rest is for floats.
};

INLINE struct output_range range_of(const struct depthwise *a) {
    return (struct output_range){a->output_zero, a->low, a->high};
}

#if defined(__x86_64__)
// The vector code multiplies two taps at once. Interleaving them splits each 8 channels between
// two sums, and packing those joins them again. Weights and scaling are stored in that order.
AVX2 static inline void interleave(struct weights *w, int vector_lanes) {
    for (int64_t tap = 0; tap < w->count; tap += 2) {
        __m256i *pair = (__m256i *)w->shorts[tap];
        __m256i a = pair[0], b = pair[1], c = pair[2], d = pair[3];
        pair[0] = _mm256_unpacklo_epi16(a, c);
        pair[vector_lanes / 16] = _mm256_unpackhi_epi16(a, c);
        pair[32 / vector_lanes] = _mm256_unpacklo_epi16(b, d);
        pair[3] = _mm256_unpackhi_epi16(b, d);
    }
    for (int row = 0; row < 3; row++) {
        __m128i *fours = (__m128i *)&w->table + 8 * row, before[8];
        memcpy(before, fours, sizeof before);
        for (int at = 0, run = vector_lanes / 4; at < 8; at++)
            fours[at / run * run + at % 2 * run / 2 + at % run / 2] = before[at];
    }
}

AVX512 static inline void load_shortcuts_avx512(struct weights *w) {
    for (int v = 0; v < 2; v++) w->by_avx512[v] = load_shortcut_avx512(&w->table.low, 16 * v);
}

AVX2 static inline void load_shortcuts_avx2(struct weights *w) {
    for (int v = 0; v < 4; v++) w->by_avx2[v] = load_shortcut_avx2(&w->table.low, 8 * v);
}

// Four results at a time, so that they share each load of weights.
#define TOGETHER 4

// A strip starts at an even column, so in a block two results lie side by side.
AVX512 INLINE void byte_results_avx512(const struct weights *w, int64_t taps, int64_t at,
                                       int64_t step, int count, int once, struct output_range range,
                                       const struct row *results, int64_t x, enum set set) {
    __m512i low[TOGETHER], high[TOGETHER], words[TOGETHER];
    UNROLLED for (int i = 0; i < count; i++) {
        low[i] = _mm512_load_si512(w->table.low.bias);
        high[i] = _mm512_load_si512(w->table.low.bias + 16);
    }
    for (int64_t tap = 0; tap < taps; tap += 2) {
        __m512i for_low = _mm512_load_si512(w->shorts[tap]);
        __m512i for_high = _mm512_load_si512(w->shorts[tap + 1]);
        UNROLLED for (int i = 0; i < count; i++) {
            __m512i first = _mm512_load_si512(w->taps[tap] + at + i * step);
            __m512i second = _mm512_load_si512(w->taps[tap + 1] + at + i * step);
            KEEP_IN_REGISTER(first); // Or GCC loads each twice.
            KEEP_IN_REGISTER(second);
            ADD_PAIR_PRODUCTS(low[i], _mm512_unpacklo_epi16(first, second), for_low, set);
            ADD_PAIR_PRODUCTS(high[i], _mm512_unpackhi_epi16(first, second), for_high, set);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        words[i] = _mm512_packs_epi32(scale_avx512(low[i], &w->by_avx512[0], once),
                                      scale_avx512(high[i], &w->by_avx512[1], once));
        words[i] = _mm512_adds_epi16(words[i], _mm512_set1_epi16(range.zero));
    }
    __mmask32 lanes = _bzhi_u32(~0u, results->lanes);
    UNROLLED for (int i = 0; i < count; i += 2) {
        __m512i bytes = _mm512_packus_epi16(words[i], words[MIN(i + 1, count - 1)]);
        bytes = _mm512_max_epu8(bytes, _mm512_set1_epi8(range.low));
        bytes = _mm512_min_epu8(bytes, _mm512_set1_epi8(range.high));
        bytes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), bytes);
        uint8_t *to = pixel_at(results, x + i);
        if (i + 1 < count && !results->is_flat) {
            _mm512_storeu_si512(to, bytes);
            continue;
        }
        _mm256_mask_storeu_epi8(to, lanes, _mm512_castsi512_si256(bytes));
        if (i + 1 < count)
            _mm256_mask_storeu_epi8(to + results->pixel_bytes, lanes,
                                    _mm512_extracti64x4_epi64(bytes, 1));
    }
}

AVX512 static inline void byte_strip_avx512(const struct strip *strip, const struct weights *w,
                                            int64_t step, int once, enum set set) {
    struct output_range range = w->range;
    struct row results = strip->results;
    int64_t i = 0, taps = w->count, count = strip->count, x = strip->x;
#define RESULTS(count) \
    byte_results_avx512(w, taps, i * step, step, count, once, range, &results, x + i, set)
    for (; taps == 9 && i + TOGETHER <= count; i += TOGETHER)
        byte_results_avx512(w, 9, i * step, step, TOGETHER, once, range, &results, x + i, set);
    for (; i + TOGETHER <= count; i += TOGETHER) RESULTS(TOGETHER);
    if (count - i == 3) RESULTS(3);
    if (count - i == 2) RESULTS(2);
    if (count - i == 1) RESULTS(1);
#undef RESULTS
}

AVX2 INLINE __m256i byte_result_avx2(const struct weights *w, int64_t taps, int64_t at, int once,
                                     struct output_range range, int vectors) {
    __m256i sums[4], words[2] = {0};
    for (int k = 0; k < 4; k++) sums[k] = ((const __m256i *)w->table.low.bias)[k];
    for (int64_t tap = 0; tap < taps; tap += 2) {
        UNROLLED for (int k = 0; k < vectors; k += 2) {
            const __m256i *weights = (const __m256i *)w->shorts[tap] + k;
            __m256i first = ((const __m256i *)(w->taps[tap] + at))[k / 2];
            __m256i second = ((const __m256i *)(w->taps[tap + 1] + at))[k / 2];
            KEEP_IN_REGISTER(first);
            KEEP_IN_REGISTER(second);
            __m256i low = _mm256_madd_epi16(_mm256_unpacklo_epi16(first, second), weights[0]);
            __m256i high = _mm256_madd_epi16(_mm256_unpackhi_epi16(first, second), weights[1]);
            sums[k] = _mm256_add_epi32(sums[k], low);
            sums[k + 1] = _mm256_add_epi32(sums[k + 1], high);
            KEEP_IN_REGISTER(sums[k]); // Or GCC copies them at every step.
            KEEP_IN_REGISTER(sums[k + 1]);
        }
    }
    for (int k = 0; k < vectors; k += 2) {
        __m256i packed = _mm256_packs_epi32(scale_avx2(sums[k], &w->by_avx2[k], once),
                                            scale_avx2(sums[k + 1], &w->by_avx2[k + 1], once));
        words[k / 2] = _mm256_adds_epi16(packed, _mm256_set1_epi16(range.zero));
    }
    __m256i bytes = _mm256_permute4x64_epi64(_mm256_packus_epi16(words[0], words[1]), 0xD8);
    bytes = _mm256_max_epu8(bytes, _mm256_set1_epi8(range.low));
    return _mm256_min_epu8(bytes, _mm256_set1_epi8(range.high));
}

AVX2 static inline void byte_strip_avx2(const struct strip *strip, const struct weights *w,
                                        int64_t step, int once) {
    struct output_range range = w->range;
    struct row results = strip->results;
    for (int64_t x = strip->x, end = x + strip->count, taps = w->count, at = 0; x < end;) {
        uint8_t *to = pixel_at(&results, x);
        for (int64_t stop = run_end(&results, x, end); x < stop; x++, at += step) {
            __m256i bytes = w->lanes <= 16 ? byte_result_avx2(w, taps, at, once, range, 2)
                           : taps == 9    ? byte_result_avx2(w, 9, at, once, range, 4)
                                          : byte_result_avx2(w, taps, at, once, range, 4);
            store_some(to, &bytes, results.lanes, 1, SET_AVX2);
            to += results.pixel_bytes;
        }
    }
}
#endif

INLINE void load_weights(const struct sliding *sliding, const struct strip *strip, void *state,
                         int type, enum set set) {
    const struct depthwise *a = (const struct depthwise *)sliding;
    struct weights *w = state;
    struct row filter = row_of(&a->filter, 0, 0, strip->group);
    w->count = sliding->down.kernel * sliding->across.kernel, w->lanes = filter.lanes;
    if (is_float(type)) {
        for (int64_t tap = 0; tap < w->count; tap++)
            load_floats(&filter, tap, w->floats[tap], type, set);
        const float *bias = a->per_channel;
        load_some(w->bias, bias + strip->group * LANES, filter.lanes, 4, set);
        w->low = a->low, w->high = a->high;
        if (w->lanes < LANES) memset(w->results, 0, sizeof w->results);
        return;
    }
    for (int64_t tap = 0; tap < w->count; tap++)
        load_shorts(&filter, tap, w->shorts[tap], a->filter_zero, UINT8, set);
    memset(w->shorts[w->count], 0, sizeof w->shorts[0]);
    size_t table_bytes = type == UINT8 ? sizeof(struct scaling) : sizeof(struct wide_scaling);
    memcpy(&w->table, (const uint8_t *)a->per_channel + strip->group * table_bytes, table_bytes);
    if (type == UINT8 && set == SET_PORTABLE) load_scaler(&w->table.low, &w->scaler);
#if defined(__x86_64__)
    if (type != UINT8 || set == SET_PORTABLE) return;
    w->range = range_of(a);
    w->rounds_once = rounds_once(&w->table.low, filter.lanes, w->range);
    interleave(w, set >= SET_AVX512 ? 32 : 16);
    if (set >= SET_AVX512) load_shortcuts_avx512(w);
    else load_shortcuts_avx2(w);
#endif
}

INLINE void integer_result(const struct depthwise *a, const struct strip *strip,
                           const struct weights *w, int64_t i, int64_t step, int type,
                           enum set set) {
    const struct scaling *by = &w->table.low;
    struct output_range range = range_of(a);
    int32_t sums[LANES];
    EACH_LANE sums[lane] = type == UINT8 ? by->bias[lane] : 0;
    for (int64_t tap = 0; tap < w->count; tap++) {
        const int16_t *pixel = (const int16_t *)(w->taps[tap] + i * step);
        ONE_STEP_AT_A_TIME;
        EACH_LANE sums[lane] += pixel[lane] * w->shorts[tap][lane];
    }
    if (type == UINT8) {
        uint8_t bytes[LANES];
        scale_to_bytes(sums, &w->scaler, range, bytes);
        return store_bytes(&strip->results, strip->x + i, bytes, set);
    }
    EACH_LANE {
        int64_t bias = (uint64_t)w->table.bias_high[lane] << 32 | (uint32_t)by->bias[lane];
        int64_t scaled = scale_wide(sums[lane] + bias, by->mantissa[lane], by->exponent[lane]);
        sums[lane] = MIN(MAX(scaled + range.zero, range.low), range.high);
    }
    store_ints(&strip->results, strip->x + i, sums, type, set);
}

// Defines `float_results_SET`. A tile is a vector of channels of some pixels, whose sums stay in
// registers. The last tile overlaps the one before. A narrow strip takes whole pixels instead.
#define FLOAT_RESULTS(set, target, vector, mm)                                                     \
    target INLINE void float_tile_##set(struct weights *w, int64_t at, int64_t step,               \
                                        int64_t first, const int pixels, const int vectors,        \
                                        float *results) {                                          \
        vector sums[TILE_PIXELS], low = mm##_set1_ps(w->low), high = mm##_set1_ps(w->high);        \
        UNROLLED for (int k = 0; k < pixels * vectors; k++)                                        \
            sums[k] = ((vector *)(w->bias + first))[k % vectors];                                  \
        for (int64_t tap = 0; tap < w->count; tap++) {                                             \
            const uint8_t *pixel = w->taps[tap] + at + first * sizeof(float);                      \
            __asm__("" : "+r"(pixel)); /* Indexed operands would take twice the slots. */          \
            UNROLLED for (int k = 0; k < pixels * vectors; k++)                                    \
                sums[k] = mm##_fmadd_ps(                                                           \
                    ((vector *)(pixel + k / vectors * step))[k % vectors],                         \
                    ((vector *)(w->floats[tap] + first))[k % vectors], sums[k]);                   \
        }                                                                                          \
        UNROLLED for (int k = 0; k < pixels * vectors; k++)                                        \
            ((vector *)(results + k / vectors * LANES + first))[k % vectors] =                     \
                mm##_min_ps(high, mm##_max_ps(low, sums[k]));                                      \
    }                                                                                              \
    target static inline void float_results_##set(struct weights *w, int64_t at, int64_t step,     \
                                                  int64_t count) {                                 \
        enum { EACH = sizeof(vector) / sizeof(float), PIXEL = LANES * sizeof(float) };             \
        for (int64_t n = 0; count < TILE_PIXELS && n < count; n++)                                 \
            float_tile_##set(w, at + n * step, step, 0, 1, LANES / EACH, w->results[n]);           \
        for (int64_t next = 0; count >= TILE_PIXELS && next < count; next += TILE_PIXELS)          \
            for (int64_t n = MIN(next, count - TILE_PIXELS), c = 0; c < w->lanes; c += EACH) {     \
                int64_t from = at + n * step;                                                      \
                float *to = w->results[n];                                                         \
                if (step == PIXEL) float_tile_##set(w, from, PIXEL, c, TILE_PIXELS, 1, to);        \
                else float_tile_##set(w, from, step, c, TILE_PIXELS, 1, to);                       \
            }                                                                                      \
    }

#if defined(__x86_64__)
// As in `clamp_float`, a NaN in the second operand passes through.
FLOAT_RESULTS(avx512, AVX512, __m512, _mm512)
FLOAT_RESULTS(avx2, AVX2, __m256, _mm256)
#endif

INLINE void float_results(struct weights *w, int64_t at, int64_t step, int64_t count,
                          enum set set) {
    ON_X86(if (set >= SET_AVX512) return float_results_avx512(w, at, step, count);)
    ON_X86(if (set == SET_AVX2) return float_results_avx2(w, at, step, count);)
    for (int64_t n = 0; n < count; n++) {
        float sums[LANES], low = w->low, high = w->high;
        EACH_LANE sums[lane] = w->bias[lane];
        for (int64_t tap = 0; tap < w->count; tap++) {
            const float *pixel = (const float *)(w->taps[tap] + at + n * step);
            ONE_STEP_AT_A_TIME;
            EACH_LANE sums[lane] += pixel[lane] * w->floats[tap][lane];
        }
        EACH_LANE w->results[n][lane] = clamp_float(sums[lane], low, high);
    }
}

INLINE void convolve(const struct sliding *sliding, const struct strip *strip, void *state,
                     int type, enum set set) {
    const struct depthwise *a = (const struct depthwise *)sliding;
    struct weights *w = state;
    struct axis across = sliding->across;
    int64_t size = widened_bytes(type), step = across.stride * size, tap = 0, i = 0;
    for (int64_t row = 0, rows = sliding->down.kernel; row < rows; row++)
        for (int64_t column = 0; column < across.kernel; column++)
            w->taps[tap++] = strip->lines[row] + column * across.dilation * size;
    w->taps[tap] = w->taps[0]; // Completes an odd tap's pair, with weights of zero.
    if (is_float(type)) {
        for (; i < strip->count; i += HELD_PIXELS) {
            int64_t count = MIN(strip->count - i, HELD_PIXELS), x = strip->x + i;
            float_results(w, i * step, step, count, set);
            store_float_run(&strip->results, x, x + count, *w->results, w->lanes, NULL, type, set);
        }
        return;
    }
#if defined(__x86_64__)
    if (type == UINT8 && set >= SET_AVX512)
        return w->rounds_once ? byte_strip_avx512(strip, w, step, 1, set)
                              : byte_strip_avx512(strip, w, step, 0, set);
    if (type == UINT8 && set == SET_AVX2)
        return w->rounds_once ? byte_strip_avx2(strip, w, step, 1)
                              : byte_strip_avx2(strip, w, step, 0);
#endif
    for (; i < strip->count; i++) integer_result(a, strip, w, i, step, type, set);
}

#define DEPTHWISE(name, type)                                                              \
    INLINE void name(const struct depthwise *a, uint32_t part, uint32_t parts, enum set set) { \
        struct weights weights;                                                            \
        const struct depthwise own = *a; /* A copy, which no store can alias. */           \
        slide(&own.sliding, part, parts, load_weights, convolve, &weights, type, set);                \
    }                                                                                      \
    PIXEL_KERNEL(name)

DEPTHWISE(depthwise_quint8, UINT8)
DEPTHWISE(depthwise_qint16, INT16)
DEPTHWISE(depthwise_float16, FLOAT16)
DEPTHWISE(depthwise_float32, FLOAT32)
ON_X86(PIXEL_KERNEL_FOR(depthwise_quint8, avx512vnni, AVX512 __attribute__((flatten)), SET_VNNI))
