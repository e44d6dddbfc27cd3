// The recurrence of an LSTM, without a layer norm. `recurrent.py` is the twin.
#include <math.h>

#include "halves.h"
#include "requantize.h"
#include "scratch.h"

enum { FORGET, CELL, OUTPUT, INPUT };
enum { NONE, RELU, RELU_N1_TO_1, RELU6 };

struct lstm {
    void *result;
    const void *gates, *state, *recurrent, *peephole, *projection, *projection_bias;
    int64_t batch, steps, gate_count, cells, width, activation;
    double cell_clip, projection_clip;
    // The rest is for integers.
    int64_t cell_bits, hidden_zero, output_zero;
    const int64_t (*multipliers)[2]; // Four recurrent ones, four peephole ones, hidden, projection.
    const int16_t (*tables)[65536];  // The logistic function, a gate's tanh and the cell's.
};

#define CLAMP(x, low, high) MIN(MAX(x, low), high)
#define CLIPPED(x, limit) ((limit) > 0 ? CLAMP(x, -(limit), limit) : (x))
#define SHORT(x) CLAMP(x, INT16_MIN, INT16_MAX)
#define BYTE(x) CLAMP(x, INT8_MIN, INT8_MAX)

INLINE float dot_halves(const uint16_t *row, const float *x, int64_t depth) {
    float sums[16] = {0}, total = 0;
    int64_t at = 0;
    for (; at + 16 <= depth; at += 16)
        for (int n = 0; n < 16; n++) sums[n] += widen_half(row[at + n]) * x[at + n];
    for (; at < depth; at++) total += widen_half(row[at]) * x[at];
    for (int n = 0; n < 16; n++) total += sums[n];
    return total;
}

INLINE float activated(const struct lstm *a, float x) {
    if (a->activation > RELU6) return tanhf(x);
    if (a->activation == RELU_N1_TO_1) return CLAMP(x, -1, 1);
    return a->activation == NONE ? x : a->activation == RELU ? MAX(x, 0) : CLAMP(x, 0, 6);
}

INLINE float real_gate(const struct lstm *a, const uint16_t *given, const float *output, int gate,
                       int64_t at, float cell) {
    at += gate * a->cells;
    float x = dot_halves((const uint16_t *)a->recurrent + at * a->width, output, a->width);
    x += widen_half(given[at]) + ((const float *)a->peephole)[at] * cell;
    return gate == CELL ? activated(a, x) : 1 / (1 + expf(-x));
}

INLINE uint32_t lstm_float16(const struct lstm *a, uint32_t part, uint32_t parts) {
    int64_t cells = a->cells, width = a->width, size = width + cells;
    float *output = (float *)scratch(4 * (size + cells));
    if (!output) return OUT_OF_MEMORY;
    float *cell = output + width, *hidden = cell + cells;
    for (int64_t row = part; row < a->batch; row += parts) {
        const uint16_t *state = (const uint16_t *)a->state + row * size;
        for (int64_t at = 0; at < size; at++) output[at] = widen_half(state[at]);
        for (int64_t step = row * a->steps; step < (row + 1) * a->steps; step++) {
            const uint16_t *given = (const uint16_t *)a->gates + step * a->gate_count * cells;
            for (int64_t at = 0; at < cells; at++) {
#define GATE(gate) real_gate(a, given, output, gate, at, cell[at])
                float forget = GATE(FORGET), admit = a->gate_count > INPUT ? GATE(INPUT) : 1 - forget;
                float sum = forget * cell[at] + admit * GATE(CELL);
                cell[at] = CLIPPED(sum, (float)a->cell_clip);
                hidden[at] = GATE(OUTPUT) * activated(a, cell[at]);
#undef GATE
            }
            if (!a->projection) memcpy(output, hidden, 4 * width);
            for (int64_t at = 0; a->projection && at < width; at++) {
                float sum = dot_halves((const uint16_t *)a->projection + at * cells, hidden, cells);
                sum += ((const float *)a->projection_bias)[at];
                output[at] = CLIPPED(sum, (float)a->projection_clip);
            }
            uint16_t *result = (uint16_t *)a->result + step * size;
            for (int64_t at = 0; at < size; at++) result[at] = round_to_half(output[at]);
        }
    }
    return 0;
}

INLINE int32_t dot_bytes(const int8_t *row, const int16_t *x, int64_t depth) {
    int32_t total = 0;
    for (int64_t at = 0; at < depth; at++) total += row[at] * x[at];
    return total;
}

INLINE int64_t scaled(const struct lstm *a, int32_t value, int multiplier) {
    return scale_double(value, a->multipliers[multiplier][0], a->multipliers[multiplier][1]);
}

INLINE int32_t shifted(int32_t value, int bits) {
    int32_t size = (abs(value) + (1 << bits >> 1)) >> bits;
    return value < 0 ? -size : size;
}

INLINE int32_t integer_gate(const struct lstm *a, const int16_t *given, const int16_t *output,
                            int gate, int64_t at, int32_t cell) {
    at += gate * a->cells;
    int32_t sum = dot_bytes((const int8_t *)a->recurrent + at * a->width, output, a->width);
    int64_t x = given[at] + scaled(a, sum, gate);
    x = SHORT(x) + scaled(a, ((const int32_t *)a->peephole)[at] * cell, 4 + gate);
    return a->tables[gate == CELL][SHORT(x) + 32768];
}

INLINE uint32_t lstm_qint16(const struct lstm *a, uint32_t part, uint32_t parts) {
    int64_t cells = a->cells, width = a->width, size = width + cells, zero = a->hidden_zero;
    int16_t *hidden = (int16_t *)scratch(2 * cells);
    if (!hidden) return OUT_OF_MEMORY;
    for (int64_t row = part; row < a->batch; row += parts) {
        const int16_t *output = (const int16_t *)a->state + row * size;
        for (int64_t step = row * a->steps; step < (row + 1) * a->steps; step++) {
            const int16_t *given = (const int16_t *)a->gates + step * a->gate_count * cells;
            int16_t *result = (int16_t *)a->result + step * size;
            for (int64_t at = 0; at < cells; at++) {
#define GATE(gate) integer_gate(a, given, output, gate, at, cell)
                int32_t cell = output[width + at], forget = GATE(FORGET);
                int32_t admit = a->gate_count > INPUT ? GATE(INPUT) : 32767 - forget;
                int16_t added = shifted(admit * GATE(CELL), 30 - a->cell_bits);
                cell = shifted(forget * cell, 15) + added;
                result[width + at] = cell = CLIPPED(SHORT(cell), (int32_t)a->cell_clip);
                int64_t x = scaled(a, GATE(OUTPUT) * a->tables[2][(int16_t)cell + 32768], 8);
#undef GATE
                if (a->projection) hidden[at] = BYTE(x - zero) + zero;
                else result[at] = BYTE(x + zero) - a->output_zero;
            }
            for (int64_t at = 0; a->projection && at < width; at++) {
                int32_t sum = dot_bytes((const int8_t *)a->projection + at * cells, hidden, cells);
                int64_t x = scaled(a, sum + ((const int32_t *)a->projection_bias)[at], 9);
                x = BYTE(x + a->output_zero);
                result[at] = CLIPPED(x, (int32_t)a->projection_clip) - a->output_zero;
            }
            output = result;
        }
    }
    return 0;
}

KERNEL(lstm_float16)
KERNEL(lstm_qint16)
