// Rounds a model's float32 constants to fp16. NumPy does not use x86's instruction for that.
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2,f16c")))
static size_t round_eights(const float *reals, uint16_t *halves, size_t count) {
    size_t done = 0;
    for (; done + 8 <= count; done += 8) {
        __m256 own = _mm256_loadu_ps(reals + done);
        // A NaN's bits must not depend on the host.
        if (_mm256_movemask_ps(_mm256_cmp_ps(own, own, _CMP_UNORD_Q))) break;
        _mm_storeu_si128((__m128i *)(halves + done), _mm256_cvtps_ph(own, 0));
    }
    return done;
}
#endif

// Returns how many of the first values it has rounded, which may be none.
size_t qc_round_to_halves(const float *reals, uint16_t *halves, size_t count) {
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C.
    if (__builtin_cpu_supports("avx2")) return round_eights(reals, halves, count);
#endif
    return 0;
}
