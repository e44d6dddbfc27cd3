// The inner loops of dot.c for one instruction set. It is included once for each, after defining
//     SET(name), TARGET, VECTOR_BYTES (of a vector), INPUTS (rows of x in a full tile), ADD_PAIRS, ADD_REALS
//     and FOLD(a, b, add), which adds the neighbouring lanes of `a`, and then those of `b`.
//
// A vector of packed weights has several "planes": the first value of each word, the second, and so
// on. Shifts take one out, and the input has been staged in the same order. For integer
// inputs they come out unsigned, too high by half their range, which takes fewer shifts.

typedef int32_t SET(ints) __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(1)));
typedef uint16_t SET(shorts) __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(1)));
typedef float SET(reals) __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(1)));
#define INTS SET(ints)
#define SHORTS SET(shorts)
#define REALS SET(reals)

TARGET INLINE INTS SET(plane)(INTS packed, int plane, int bits, int is_real) {
    if (bits == (is_real ? 32 : 16)) return packed;
    uint16_t most = (1 << bits) - 1, signs = UINT16_MAX / most << (bits - 1);
    if (!is_real) return (INTS)(((SHORTS)packed ^ signs) >> bits * plane & most);
    return (INTS) __builtin_convertvector(packed << (32 - bits - bits * plane) >> (32 - bits), REALS);
}

TARGET INLINE INTS SET(add)(INTS a, INTS b, int is_real) {
    if (is_real) return (INTS)((REALS)a + (REALS)b);
    return a + b;
}

TARGET INLINE void SET(tile)(struct tile *t, int64_t top, int bits, int is_real,
                             int is_scaled, int inputs) {
    int planes = (is_real ? 32 : 16) / bits, count = inputs * ROWS;
    INTS sums[INPUTS * ROWS];
    const INTS *rows[ROWS];
    const REALS *scales[ROWS];
    _Pragma("GCC unroll 16") for (int n = 0; n < count; n++) sums[n] = (INTS){0};
    UNROLLED for (int row = 0; row < ROWS; row++) {
        int64_t own = MIN(top + row, t->count - 1);
        rows[row] = (const INTS *)(t->rows + own * t->row_pitch);
        scales[row] = (const REALS *)(t->scales + own * t->scale_pitch);
    }
    for (int64_t step = t->first; step < t->end; step++, t->next.at += t->next.bytes) {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            const INTS *at = rows[row] + step;
            fetch_stream(&t->next, row % STREAMS);
            INTS packed = *(const volatile INTS *)at; // Or the compiler loads it for each plane.
            _Pragma("GCC unroll 16") for (int plane = 0; plane < planes; plane++) {
                INTS weights = SET(plane)(packed, plane, bits, is_real);
                if (is_scaled) weights = (INTS)((REALS)weights * scales[row][step]);
                UNROLLED for (int i = 0; i < inputs; i++) {
                    INTS x = ((const INTS *)(t->x + i * t->x_pitch))[step * planes + plane];
                    if (is_real) ADD_REALS(sums[i * ROWS + row], weights, x);
                    else ADD_PAIRS(sums[i * ROWS + row], weights, x);
                }
            }
        }
    }
    UNROLLED for (int lanes = VECTOR_BYTES / 4; lanes > 1; lanes /= 2, count = (count + 1) / 2)
        UNROLLED for (int n = 0; 2 * n < count; n++)
            sums[n] = FOLD(sums[2 * n], sums[MIN(2 * n + 1, count - 1)], is_real);
    UNROLLED for (int i = 0; i < inputs; i++)
        memcpy(t->sums[i].ints + top, (const char *)sums + i * ROWS * 4, ROWS * 4);
}

#define TILES(name, ...)                                                                      \
    TARGET __attribute__((noinline)) static void SET(name)(struct tile *t, int inputs) {      \
        struct tile own = *t; /* A copy, which no store can alias. */                         \
        for (int64_t top = 0; top < own.count; top += ROWS) {                                 \
            if (inputs == 1) SET(tile)(&own, top, __VA_ARGS__, 1);                            \
            else SET(tile)(&own, top, __VA_ARGS__, INPUTS);                                   \
        }                                                                                     \
        t->next = own.next;                                                                   \
    }
TILES(int2, 2, 0, 0)
TILES(int4, 4, 0, 0)
TILES(int16, 16, 0, 0)
TILES(real2, 2, 1, 0)
TILES(real4, 4, 1, 0)
TILES(real8, 8, 1, 0)
TILES(real32, 32, 1, 0)
TILES(blocks2, 2, 1, 1)
TILES(blocks4, 4, 1, 1)
TILES(blocks8, 8, 1, 1)

static const struct tiles SET(tiles) = {
    VECTOR_BYTES,
    INPUTS,
    {SET(int2), SET(int4), NULL, SET(int16)},
    {SET(real2), SET(real4), SET(real8), SET(real32)},
    {SET(blocks2), SET(blocks4), SET(blocks8)},
};

#undef TILES
#undef INTS
#undef SHORTS
#undef REALS
#undef SET
#undef TARGET
#undef VECTOR_BYTES
#undef INPUTS
#undef ADD_PAIRS
#undef ADD_REALS
#undef FOLD
