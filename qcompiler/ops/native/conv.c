// Convolutions and matrix products, between any layouts. `convolution/kernels.py` is the twin.
//
// Results are made a patch at a time. What the patch reads is first "staged": gathered from its
// blocks, padded, and widened to the words that `multiply` takes, so that each step of the product
// finds its word at a fixed offset from any pixel. Each 32 output channels then reuse it.
#include "conv_panels.h"
#include "conv_stage.h"

#if defined(__x86_64__)
// What QUADS add to each pixel's sums by leaving the zero point on the weights.
AVX2 static inline void find_pixel_excess(const struct convolution *c, struct plan *p,
                                          int64_t count, int32_t weight_zero) {
    int64_t whole = (p->tap_steps - 1) / 8 * 32;
    __m256i last = (__m256i)((ints8){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(p->tap_steps - whole / 4));
    for (int64_t n = 0; n < count; n++) {
        __m256i none = {0}, total = none;
        for (int64_t step = 0; step < p->steps; step += p->tap_steps) {
            const uint8_t *tap = p->pixels[n] + p->offsets[step];
            for (int64_t at = 0; at < whole; at += 32)
                total += _mm256_sad_epu8(_mm256_loadu_si256((const void *)(tap + at)), none);
            total += _mm256_sad_epu8(_mm256_loadu_si256((const void *)(tap + whole)) & last, none);
        }
        int64_t centred = total[0] + total[1] + total[2] + total[3] - 4 * p->steps * c->input_zero;
        p->pixel_excess[n] = centred * weight_zero;
    }
}
#endif

INLINE const uint8_t *panel_of(const struct convolution *c, const uint8_t *weights, int64_t steps,
                               words *panel, words *excess, struct streams *next, int byte,
                               enum arithmetic kind, enum set set) {
    ON_AVX_VNNI(if (kind == QUADS && set == SET_AVX2)
                    return quad_panel_avxvnni(c, weights, steps, panel, excess);)
    ON_X86(if (kind == QUADS) return quad_panel_vnni(c, weights, steps, panel, excess);)
    if (c->bits) return weights;
    if (kind == PAIRS && c->weight_type == INT16) split_pairs(weights, steps, panel, byte);
    else if (kind == PAIRS) widen_quads(c, weights, steps, panel, set);
    else if (c->weight_type == FLOAT16) widen_halves(weights, steps, panel, next, set);
    else return weights;
    return (const uint8_t *)panel;
}

INLINE int has_winograd(enum activations activations, enum arithmetic kind) {
    return kind == FLOATS || (activations == OF_BYTES && kind == PAIRS);
}

#if HAS_AMX
// Whether enough of each tile would be used, to beat the vector unit.
INLINE int suits_amx(const struct convolution *c, enum arithmetic kind) {
    int64_t pixels = c->output.width * (c->form == BATCHED ? 1 : c->output.height);
    int64_t neighbours = c->depth * (c->columns.dilation == 1 ? c->columns.kernel : 1);
    if (kind == QUADS) return pixels >= 4 && neighbours >= 16;
    return c->input.type == FLOAT16 && pixels >= 8 && neighbours >= 12;
}

INLINE void tile_patch(const struct convolution *c, struct plan *p, struct patch patch,
                       enum arithmetic kind) {
    lay_tiles(&p->tiling, patch, p->staged, p->columns.result_step * p->pitch,
              p->rows.result_step * p->row_pitch);
    if (kind == FLOATS)
        split_staged(p->staged, staged_size(c->rows, p->rows, patch.height) * p->row_pitch);
}
#endif

INLINE void make_patch(const struct convolution *c, struct plan *p, struct patch patch, int by_amx,
                       int has_pixel_excess, enum activations activations, enum arithmetic kind,
                       enum set set) {
    int is_widened = kind == PAIRS ? c->weight_type != INT16 : c->weight_type == FLOAT16;
    int64_t step_bytes = sizeof(words) >> is_widened, matrix = patch.group;
    if (c->form == BATCHED)
        matrix = (matrix * c->weight_height + patch.batch % c->weight_height) * c->weight_width +
                 patch.top % c->weight_width;
    const uint8_t *weights = c->weights + matrix * p->steps * step_bytes;
    int64_t count = patch.height * patch.width;
    int64_t lanes = MIN(c->output.channels - patch.group * LANES, LANES);
    struct product product = {p->pixels, .sums = p->sums, .pixel_count = count, .lanes = lanes,
                              .has_fours = p->tap_steps % 4 == 0 || p->tap_steps == p->steps};
    words excess = {0}, *restrict sums = p->sums;
    wide_sums *restrict totals = p->totals;
    if (activations == OF_SHORTS) memset(totals, 0, count * sizeof *totals);
    // The host itself foresees only short strides.
    if (activations == OF_FLOATS && c->output.is_flat && c->output.pixel_bytes > 256)
        EACH_PIXEL(&c->output, patch, __builtin_prefetch(pixel_at(&row, x), 0, 2));
    int by_winograd = has_winograd(activations, kind) && p->method == BY_WINOGRAD;
    if (by_winograd)
        winograd_sums(c, p->workings, patch, weights, p->tap_steps, lanes, sums,
                      take_streams(&p->next, p->next_rate * count * p->steps), kind, set);
    for (int64_t step = 0; !by_winograd && step < p->steps; step += PANEL_STEPS) {
        product.offsets = p->offsets + step;
        product.steps = MIN(p->steps - step, PANEL_STEPS);
        product.next = take_streams(&p->next, p->next_rate * count * product.steps);
        product.accumulates = step && activations != OF_SHORTS;
        for (int byte = 0; byte <= (activations == OF_SHORTS && c->weight_type == INT16); byte++) {
            const uint8_t *from = c->bits ? (uint8_t *)p->panel : weights + step * step_bytes;
            if (c->bits) widen_narrow(c, matrix, step, product.steps, p->tap_steps, p->panel, kind);
            int keeps_halves = by_amx && c->weight_type == FLOAT16;
            // With few pixels, it is the panel that takes the time.
            struct streams *next = count < 6 && product.next.bytes ? &product.next : NULL;
            product.panel = keeps_halves ? from
                : panel_of(c, from, product.steps, p->panel, &excess, next, byte, kind, set);
            ON_AMX(if (by_amx) multiply_amx(&p->tiling, &product, p->workings, keeps_halves, kind);)
            if (!by_amx) multiply(&product, kind, set);
            if (activations == OF_SHORTS)
                for (int64_t n = 0; n < count; n++)
                    EACH_LANE totals[n][lane] += (uint64_t)sums[n].ints[lane] << 8 * byte;
        }
    }
    ON_AMX(if (by_amx) gather_sums(&p->tiling, patch, sums);)
    if (has_pixel_excess)
        for (int64_t n = 0; n < count; n++) EACH_LANE sums[n].ints[lane] -= p->pixel_excess[n];
    if (activations == OF_BYTES) finish_bytes(c, patch, lanes, sums, &excess, (void *)totals, set);
    if (activations == OF_SHORTS) finish_shorts(c, patch, totals, set);
    if (activations == OF_FLOATS) finish_floats(c, patch, lanes, sums, set);
}

INLINE uint32_t convolve(const struct convolution *arguments, uint32_t part, uint32_t parts,
                         int has_amx, enum activations activations, enum arithmetic kind,
                         enum set set) {
    const struct convolution own = *arguments, *c = &own; // A copy, which no store can alias.
    struct plan p;
    ON_AMX(has_amx = has_amx && suits_amx(c, kind);)
    int by_winograd = !has_amx && has_winograd(activations, kind) && suits_winograd(c);
    p.method = has_amx ? BY_AMX : by_winograd ? BY_WINOGRAD : PLAIN;
    if (!make_plan(arguments, &p, kind == QUADS ? 1 : kind == PAIRS ? 2 : 4, parts))
        return OUT_OF_MEMORY;
    ON_AMX(if (has_amx) start_amx();)
    int32_t weight_zero = kind == QUADS ? c->weight_zero - 128 * (c->weight_type == UINT8) : 0;
    int64_t groups = groups_of(&c->output), items = items_of(&c->output, &p);
    int64_t across = pieces_of(c->output.width, p.width);
    int64_t down = pieces_of(c->output.height, p.height);
    int64_t item = share_start(items, part, parts), end = share_start(items, part + 1, parts);
    int64_t pixels = c->output.batches * c->output.height * c->output.width;
    p.next = streams_of(c->next, part, parts);
    p.next_rate = (float)p.next.bytes * parts / (pixels * groups * p.steps);
    while (item < end) {
        int64_t place = item / groups, top = place / across % down * p.height;
        int64_t left = place % across * p.width;
        struct patch patch = {place / across / down, top, left,
                              MIN(p.height, c->output.height - top),
                              MIN(p.width, c->output.width - left), item % groups};
        struct patch whole = patch;
        if (by_winograd) whole.height += whole.height & 1, whole.width += whole.width & 1;
        stage(c, &p, whole, activations, kind, set);
        if (by_winograd)
            transform_inputs(c, p.workings, patch, p.staged, p.pitch, p.row_pitch, kind);
        ON_AMX(if (has_amx) tile_patch(c, &p, patch, kind);)
        ON_X86(if (weight_zero) find_pixel_excess(c, &p, patch.height * patch.width, weight_zero);)
        do make_patch(c, &p, patch, has_amx, weight_zero != 0, activations, kind, set);
        while (++item < end && ++patch.group < groups && c->form != GROUPED);
    }
    ON_AMX(if (has_amx) stop_amx();)
    return 0;
}

#define CONVOLUTION_FOR(name, suffix, target, set, activations, kind)                       \
    target uint32_t name##_##suffix(const void *arguments, uint32_t part, uint32_t parts) { \
        return convolve(arguments, part, parts, 0, activations, kind, set);                 \
    }
#define FLATTEN __attribute__((flatten))
#define CONVOLUTION(name, activations, kind)                       \
    CONVOLUTION_FOR(name, portable, , SET_PORTABLE, activations, kind) \
    ON_X86(CONVOLUTION_FOR(name, avx2, AVX2 FLATTEN, SET_AVX2, activations, kind))

CONVOLUTION(convolve_bytes, OF_BYTES, PAIRS)
CONVOLUTION(convolve_shorts, OF_SHORTS, PAIRS)
CONVOLUTION(convolve_floats, OF_FLOATS, FLOATS)
CONVOLUTION(convolve_rounded, OF_FLOATS, ROUNDED_FLOATS)

#if defined(__x86_64__)
// One body serves an instruction set and AMX, which keeps the build short.
#define CONVOLUTION_AND_AMX(name, suffix, set, activations, kind)                               \
    AVX512 FLATTEN __attribute__((noinline, noclone)) static uint32_t name##_either(            \
        const void *arguments, uint32_t part, uint32_t parts, int has_amx) {                    \
        return convolve(arguments, part, parts, has_amx, activations, kind, set);               \
    }                                                                                           \
    uint32_t name##_##suffix(const void *arguments, uint32_t part, uint32_t parts) {            \
        return name##_either(arguments, part, parts, 0);                                        \
    }                                                                                           \
    ON_AMX(uint32_t name##_amx(const void *arguments, uint32_t part, uint32_t parts) {          \
        return name##_either(arguments, part, parts, 1);                                        \
    })

ON_AVX_VNNI(CONVOLUTION_FOR(convolve_bytes, avxvnni, AVX2 FLATTEN, SET_AVX2, OF_BYTES, QUADS))
CONVOLUTION_FOR(convolve_bytes, avx512, AVX512 FLATTEN, SET_AVX512, OF_BYTES, PAIRS)
CONVOLUTION_FOR(convolve_shorts, avx512, AVX512 FLATTEN, SET_AVX512, OF_SHORTS, PAIRS)
CONVOLUTION_FOR(convolve_shorts, avx512vnni, AVX512 FLATTEN, SET_VNNI, OF_SHORTS, PAIRS)
CONVOLUTION_AND_AMX(convolve_bytes, avx512vnni, SET_VNNI, OF_BYTES, QUADS)
CONVOLUTION_AND_AMX(convolve_floats, avx512, SET_AVX512, OF_FLOATS, FLOATS)
#endif
