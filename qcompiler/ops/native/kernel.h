// What every kernel file shares. A kernel is
//     uint32_t NAME_SET(const struct arguments *, uint32_t part, uint32_t parts)
// for SET in portable (required), avx2, avxvnni, avx512, avx512vnni and amx.
// Its struct has 8-byte fields only.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// The first of `count` items that belongs to `part`. Its share ends where the next one's begins.
INLINE int64_t share_start(int64_t count, uint32_t part, uint32_t parts) {
    return count * part / parts;
}

#define KERNEL_FOR(name, set, target)                                                \
    target uint32_t name##_##set(const void *arguments, uint32_t part, uint32_t parts) { \
        return name(arguments, part, parts);                                         \
    }

// Older compilers come with assemblers that lack the instructions.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AVX_VNNI 1
#define ON_AVX_VNNI(...) __VA_ARGS__
#else
#define HAS_AVX_VNNI 0
#define ON_AVX_VNNI(...)
#endif
#if HAS_AVX_VNNI && defined(__linux__)
#define HAS_AMX 1
#define ON_AMX(...) __VA_ARGS__
#else
#define HAS_AMX 0
#define ON_AMX(...)
#endif

#if defined(__x86_64__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma,f16c,bmi2")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi2")))
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
// Through intrinsics, some compilers copy every sum to another register at every step.
#define ACCUMULATE(instruction, sum, a, b) \
    __asm__(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
// No target has VNNI, so this is the only way to it. tests/native emulates it for other hosts.
#if !defined(VNNI)
#define VNNI ACCUMULATE
#endif
// Exports an INLINE kernel in plain C once for each instruction set, for the compiler to vectorize.
#define KERNEL(name) \
    KERNEL_FOR(name, portable, ) KERNEL_FOR(name, avx2, AVX2) KERNEL_FOR(name, avx512, AVX512)
#else
#define KERNEL(name) KERNEL_FOR(name, portable, )
#endif
