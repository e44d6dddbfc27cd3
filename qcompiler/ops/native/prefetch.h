// Fetches the source of the next load while a kernel computes, as the NPU's DMA would.
#pragma once

#include "kernel.h"

#define STREAMS 4 // Far apart, they draw half as much again from memory as one does.

// As `RuntimeHandle.next_load`.
struct load {
    const uint8_t *source;
    int64_t bytes;
};

// Some `bytes` of each stream. The first is `at`.
struct streams {
    const uint8_t *at;
    int64_t bytes, apart;
};

// A thread fetches what it will itself copy.
INLINE struct streams streams_of(struct load load, uint32_t part, uint32_t parts) {
    int64_t each = load.bytes / parts / STREAMS;
    return (struct streams){load.source + share_start(load.bytes, part, parts), each, each};
}

INLINE struct streams take_streams(struct streams *all, int64_t bytes) {
    all->at += bytes;
    return (struct streams){all->at - bytes, bytes, all->apart};
}

// The lines of each stream to fetch at each of `turns`. Over `most` would stall the kernel.
INLINE int64_t pace_of(const struct streams *s, uint32_t turns, int64_t most) {
    return MIN(((uint32_t)s->bytes + 64 * turns - 1) / (64 * turns), most);
}

INLINE void fetch_stream(const struct streams *s, int stream) {
    __builtin_prefetch((const void *)((uintptr_t)s->at + stream * s->apart), 0, 2);
}

INLINE void fetch_streams(struct streams *s, int64_t lines) {
    for (; lines; lines--, s->at += 64)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++) fetch_stream(s, stream);
}
