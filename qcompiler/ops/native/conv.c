// Convolutions and matrix products, between any layouts. `convolution/kernels.py` is the twin.
//
// Results are made a patch at a time. What the patch reads is first "staged": gathered from its
// blocks, padded, and widened to the words that `multiply` takes, so that each step of the product
// finds its word at a fixed offset from any pixel. Each 32 output channels then reuse it. Blocks of
// bytes under a 1 x 1 window are often in that form already.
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

// Gives a product its panel, of the weights `from`. Returns the pixels multiplied meanwhile.
INLINE int make_panel(const struct convolution *c, const struct plan *p, struct product *product,
                      const uint8_t *from, int byte, enum arithmetic kind, enum set set) {
    int64_t steps = product->steps, count = product->pixel_count;
    int is_last = product->offsets + steps == p->offsets + p->steps;
    product->panel = (const uint8_t *)p->panel;
    if (c->bits) return 0;
    if (kind == QUADS) {
        int is_ragged = p->method == IN_PLACE && is_last && c->depth % 4;
        product->panel = signed_quads(c, from, steps, p->panel, is_ragged);
    } else if (kind == PAIRS) {
        if (c->weight_type == INT16) split_pairs(from, steps, p->panel, byte);
        else widen_quads(c, from, steps, p->panel, set);
    } else if (c->weight_type != FLOAT16 || p->method == BY_AMX) {
        product->panel = from;
    } else {
        if (kind == FLOATS && count >= 8 && product->lanes > LANES / 2) {
            ON_X86(if (set >= SET_AVX512) return widening_tile_avx512(product, from);)
            ON_X86(if (set == SET_AVX2) return widening_tile_avx2(product, from);)
        }
        // With few pixels, it is the panel that takes the time.
        struct streams *next = count < 6 && product->next.bytes ? &product->next : NULL;
        widen_halves(from, steps, p->panel, next, set);
    }
    return 0;
}

INLINE void add_zero_sums(const struct product *p, uint8_t zero, words *zero_sums, enum set set) {
    if (!zero) return; // As after every RELU.
    ON_AVX_VNNI(if (set == SET_AVX2) return add_zero_sums_avxvnni(p, zero, zero_sums);)
    ON_X86(add_zero_sums_vnni(p, zero, zero_sums);)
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
            if (c->bits) widen_narrow(c, matrix, step, product.steps, p->tap_steps, p->panel, kind);
            int done = make_panel(c, p, &product, weights + step * step_bytes, byte, kind, set);
            if (kind == QUADS) add_zero_sums(&product, c->input_zero, &excess, set);
            ON_AMX(if (by_amx) multiply_amx(&p->tiling, &product, p->workings,
                                            c->weight_type == FLOAT16, kind);)
            if (!by_amx) multiply(&product, done, kind, set);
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
    int32_t weight_zero = kind == QUADS ? c->weight_zero - 128 * (c->weight_type == UINT8) : 0;
    int is_in_place = kind == QUADS && !has_amx && !weight_zero && !c->bits && suits_in_place(c);
    p.method = has_amx ? BY_AMX : by_winograd ? BY_WINOGRAD : is_in_place ? IN_PLACE : PLAIN;
    if (!make_plan(arguments, &p, kind == QUADS ? 1 : kind == PAIRS ? 2 : 4, parts))
        return OUT_OF_MEMORY;
    ON_AMX(if (has_amx) start_amx();)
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
        if (is_in_place) point_at(c, &p, patch);
        else stage(c, &p, whole, activations, kind, set);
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
