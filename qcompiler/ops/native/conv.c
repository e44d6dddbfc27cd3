// Convolutions and matrix products, between any layouts. `convolution/kernels.py` is the twin.
//
// Results are made a patch at a time. What the patch reads is first "staged": gathered from its
// blocks, padded, and widened to the words that `multiply` takes, so that each step of the product
// finds its word at a fixed offset from any pixel. Each 32 output channels then reuse it.
#include "amx.h"
#include "conv_panels.h"
#include "conv_results.h"
#include "scratch.h"
#include "winograd.h"

#define FEWEST_PIXELS 48       // Any fewer, and making panels takes a noticeable share.
#define STAGED_BYTES (192 << 10) // What stays in an L2 cache, beside the weights going by.
#define AMX_STAGED_BYTES (768 << 10) // Its hosts have 2 MB.
#define PANEL_STEPS 128        // No more than this many pairs of 16 x 8 bits fit a 32-bit sum.

enum activations { OF_BYTES, OF_SHORTS, OF_FLOATS };
enum method { PLAIN, BY_WINOGRAD, BY_AMX };

// How an axis is staged: every position in reach, or each result's taps apart if that takes fewer.
struct span {
    int64_t result_step, tap_step, is_apart;
};

struct plan {
    int64_t height, width; // Of a whole patch.
    struct span rows, columns;
    int64_t element, pitch, row_pitch; // The bytes of a staged element, pixel and row.
    int64_t tap_steps, steps;
    uint8_t *staged;
    int64_t *offsets, *sources;
    words *panel, *sums;
    wide_sums *totals;
    struct streams next; // What is left of this thread's share of the next load.
    float next_rate;     // Its bytes for each step of each pixel.
    enum method method;
    void *workings; // A `struct winograd`, or the weights of AMX's chunks.
    ON_AMX(struct tiling tiling;)
    const uint8_t *pixels[MOST_PIXELS];
    int32_t pixel_excess[MOST_PIXELS];
};

INLINE int64_t staged_size(struct window_axis axis, struct span span, int64_t count) {
    return (count - 1) * span.result_step + (axis.kernel - 1) * span.tap_step + 1;
}

INLINE struct span span_of(struct window_axis axis, int64_t count) {
    struct span shared = {axis.stride, axis.dilation, 0}, apart = {axis.kernel, 1, 1};
    return staged_size(axis, shared, count) <= count * axis.kernel ? shared : apart;
}

// The position in the input of staged position `at`, when the first result is `first`.
INLINE int64_t source_of(struct window_axis axis, struct span span, int64_t first, int64_t at) {
    if (span.is_apart) at = at / axis.kernel * axis.stride + at % axis.kernel * axis.dilation;
    return first * axis.stride - axis.before + at;
}

INLINE int64_t pieces_of(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

// The size of even pieces of `size`, none of them much over `most`.
INLINE int64_t even_piece(int64_t size, int64_t most) {
    return pieces_of(size, pieces_of(size, most));
}

// Threads share out items: each group of channels of each patch.
INLINE int64_t items_of(const struct image *output, const struct plan *p) {
    return output->batches * pieces_of(output->height, p->height) *
           pieces_of(output->width, p->width) * groups_of(output);
}

// Sizes the patches to suit the caches, and then lower if some threads would stand idle.
INLINE void size_patches(const struct convolution *c, struct plan *p, int64_t pixel_bytes,
                         uint32_t parts) {
    int by_winograd = p->method == BY_WINOGRAD;
    int64_t spread =
        MIN(c->rows.stride, c->rows.kernel) * MIN(c->columns.stride, c->columns.kernel);
    int64_t room = p->method == BY_AMX ? AMX_STAGED_BYTES : STAGED_BYTES << by_winograd;
    int64_t most = MIN(MAX(room / (pixel_bytes * spread), FEWEST_PIXELS), MOST_PIXELS) & ~7;
    int64_t height = c->form == BATCHED ? 1 : c->output.height, rows = by_winograd ? 2 : 1;
    int64_t widest = MAX(most / height, 32) & ~7;
    // One thread must store both of two 16-bit neighbours, so patches start at even columns.
    p->width = round_up(even_piece(c->output.width, widest), 2);
    if (!by_winograd) p->width = MIN(p->width, c->output.width); // It stages whole quartets.
    p->height = round_up(even_piece(height, MAX(most / p->width / rows, 1) * rows), rows);
#if HAS_AMX
    if (p->method == BY_AMX) p->height = MIN(p->height, MOST_TILES / pieces_of(p->width, TILE));
#endif
    while (p->height > rows && p->height * p->width >= FEWEST_PIXELS) {
        int64_t items = items_of(&c->output, p);
        if (items % parts == 0 || items > 3 * parts) break;
        p->height = round_up((p->height + 1) / 2, rows);
    }
}

static int make_plan(const struct convolution *c, struct plan *p, int64_t element, uint32_t parts) {
    int64_t unit = element == 4 ? 1 : c->weight_type == INT16 ? 2 : 4;
    int64_t bytes = round_up(c->depth, unit) * element;
    p->element = element;
    p->pitch = bytes % 512 ? bytes : bytes + 64; // Or pixels would fight over the same cache sets.
    p->tap_steps = bytes / 4;
    p->steps = c->rows.kernel * c->columns.kernel * p->tap_steps;

    size_patches(c, p, bytes, parts);
    p->rows = span_of(c->rows, p->height);
    p->columns = span_of(c->columns, p->width);

    int64_t columns = staged_size(c->columns, p->columns, p->width);
    p->row_pitch = columns * p->pitch;
    int64_t fixed = (PANEL_STEPS + 3 * MOST_PIXELS) * sizeof(words);
    if (p->method == BY_WINOGRAD) fixed += winograd_bytes(c, p->height * p->width / 4);
    ON_AMX(if (p->method == BY_AMX) fixed += CHUNKS_AT_ONCE * 2 * TILE * sizeof(words);)
    int64_t tables = round_up((p->steps + columns) * sizeof(int64_t), 64);
    int64_t staged = staged_size(c->rows, p->rows, p->height) * p->row_pitch;
    ON_AMX(if (p->method == BY_AMX) staged += TILE * p->columns.result_step * p->pitch;)
    uint8_t *memory = scratch(fixed + tables + staged + 2 * sizeof(words));
    if (!memory) return 0;
    p->panel = (words *)memory;
    p->sums = p->panel + PANEL_STEPS;
    p->totals = (wide_sums *)(p->sums + MOST_PIXELS);
    p->workings = p->totals + MOST_PIXELS;
    p->offsets = (int64_t *)(memory + fixed);
    p->sources = p->offsets + p->steps;
    p->staged = memory + fixed + tables;

    int64_t *offset = p->offsets, tap_steps = p->tap_steps;
    for (int64_t y = 0; y < c->rows.kernel; y++)
        for (int64_t x = 0; x < c->columns.kernel; x++) {
            int64_t tap = y * p->rows.tap_step * p->row_pitch + x * p->columns.tap_step * p->pitch;
            for (int64_t step = 0; step < tap_steps; step++) *offset++ = tap + 4 * step;
        }
    return 1;
}

// Stages 32 channels of a pixel. Any beyond its depth are overwritten by the next pixel.
INLINE void stage_lanes(const struct row *row, int64_t x, uint8_t *to, int type, int16_t zero,
                        enum arithmetic kind, enum set set) {
    if (kind == QUADS) return load_bytes(row, x, to, set);
    if (kind != PAIRS) return load_floats(row, x, (float *)to, type, set);
    load_shorts(row, x, (int16_t *)to, zero, type, set);
}

// Makes a staged pixel's last word whole. It may write on the next pixel too.
INLINE void pad_word(uint8_t *to, int64_t bytes, uint8_t fill) {
    uint64_t fills = fill * 0x0101010101010101u;
    if (bytes > 8) memset(to, fill, bytes);
    else if (bytes) memcpy(to, &fills, 8);
}

// Stages neighbours in blocks of bytes. The last group goes first, as it may run over.
INLINE void stage_run(struct row row, int64_t x, int64_t count, uint8_t *staged, int64_t pitch,
                      int64_t depth, int64_t rest, int zero, enum arithmetic kind, enum set set) {
    int64_t element = kind == QUADS ? 1 : 2, group = (depth - 1) / LANES;
    row.lanes = LANES;
    for (row.blocks += group; group >= 0; group--, row.blocks--, rest = 0) {
        const uint8_t *from = pixel_at(&row, x), *end = from + count * LANES;
        for (uint8_t *to = staged; from < end; from += LANES, to += pitch) {
            if (kind == QUADS) copy_lanes(to + group * LANES, from, 1, set);
            else widen_bytes(&row, from, (int16_t *)to + group * LANES, zero, set);
            pad_word(to + depth * element, rest, kind == QUADS ? zero : 0);
        }
    }
}

INLINE void stage_float_run(struct row row, int64_t x, int64_t count, float *staged, int64_t pitch,
                            int64_t depth, int64_t rest, enum set set) {
    int64_t group = (depth - 1) / LANES;
    row.lanes = LANES, row.is_flat = 0;
    for (row.blocks += group; group >= 0; group--, row.blocks--)
        load_float_run(&row, x, x + count, staged + group * LANES, pitch, depth - group * LANES,
                       FLOAT16, set);
    // A short last group's weights are zeros, but a NaN times zero is still a NaN.
    for (int64_t n = 0; rest && n < count; n++) memset(staged + n * pitch + depth, 0, rest);
}

INLINE void stage(const struct convolution *c, struct plan *p, struct patch patch,
                  enum activations activations, enum arithmetic kind, enum set set) {
    const struct image input = c->input;
    int64_t element = kind == QUADS ? 1 : kind == PAIRS ? 2 : 4, pitch = p->pitch;
    int64_t first = c->form == GROUPED ? patch.group * c->depth : 0;
    int64_t depth = MIN(c->depth, input.channels - first);
    int64_t rest = p->tap_steps * 4 - depth * element;
    int64_t columns = staged_size(c->columns, p->columns, patch.width), *sources = p->sources;
    int type = activations == OF_BYTES ? UINT8 : activations == OF_SHORTS ? INT16 : input.type;
    int zero = c->input_zero, fill = kind == QUADS ? zero : 0;
    for (int64_t at = 0; at < columns; at++)
        sources[at] = source_of(c->columns, p->columns, patch.left, at);
    for (int64_t line = 0; line < staged_size(c->rows, p->rows, patch.height); line++) {
        int64_t y = source_of(c->rows, p->rows, patch.top, line);
        uint8_t *to = p->staged + line * p->row_pitch;
        if (y < 0 || y >= input.height) {
            memset(to, fill, columns * pitch);
            continue;
        }
        const struct row start = row_of(&input, patch.batch, y, first / LANES);
        for (int64_t at = 0; at < columns; at++, to += pitch) {
            int64_t x = sources[at], channel = 0;
            if (x < 0 || x >= input.width) {
                memset(to, fill, pitch);
                continue;
            }
            if (activations != OF_SHORTS && !input.is_flat) {
                int64_t most = p->columns.is_apart ? 1 : MIN(columns - at, input.width - x);
                int64_t count = activations == OF_BYTES ? run_end(&start, x, x + most) - x : most;
                if (activations == OF_BYTES)
                    stage_run(start, x, count, to, pitch, depth, rest, zero, kind, set);
                else
                    stage_float_run(start, x, count, (float *)to, pitch / 4, depth, rest, set);
                at += count - 1, to += (count - 1) * pitch;
                continue;
            }
            struct row row = start;
            row.lanes = LANES;
            for (int64_t end = input.is_flat ? depth - LANES + 1 : depth; channel < end;
                 channel += LANES, row.blocks++)
                stage_lanes(&row, x, to + channel * element, type, zero, kind, set);
            if (channel < depth) {
                row.lanes = depth - channel;
                stage_lanes(&row, x, to + channel * element, type, zero, kind, set);
            }
            pad_word(to + depth * element, rest, fill);
        }
    }
    for (int64_t y = 0, n = 0; y < patch.height; y++) {
        const uint8_t *line = p->staged + y * p->rows.result_step * p->row_pitch;
        for (int64_t x = 0; x < patch.width; x++)
            p->pixels[n++] = line + x * p->columns.result_step * pitch;
    }
}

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
    if (activations == OF_FLOATS && c->output.is_flat) // The host foresees no such strides.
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
