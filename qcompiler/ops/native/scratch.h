// Working memory for one call of a kernel. Each thread keeps its own, so that it stays cached.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "kernel.h"

#define OUT_OF_MEMORY 2

static pthread_key_t scratch_key;

__attribute__((constructor)) static void make_scratch_key(void) {
    pthread_key_create(&scratch_key, free);
}

INLINE int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Returns `size` bytes on a 64-byte boundary, or NULL. They last until the thread's next call.
static uint8_t *scratch(int64_t size) {
    int64_t *held = pthread_getspecific(scratch_key); // Its first word is its size.
    if (!held || *held < size) {
        free(held);
        held = malloc(2 * 64 + round_up(size, 64)); // Windows has no aligned_alloc.
        pthread_setspecific(scratch_key, held);
        if (!held) return NULL;
        *held = size;
    }
    return (uint8_t *)round_up((intptr_t)(held + 1), 64);
}
