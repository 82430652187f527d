// The kernel for any processor: 128-bit vectors, which SSE2 and NEON both have.
#ifndef LANES
#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif
#include "exports.h"
#if defined(__x86_64__)
#include <cpuid.h>
#endif

// The widest build that this processor and operating system can run, in floats a vector.
// It lives here because only this build is safe to call before the answer is known.
EXPORT int fedpriv_widest_lanes() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

EXPORT int fedpriv_runs_bfloat16() {
#if defined(__x86_64__)
    // Asked of the processor itself, since older compilers do not know this feature by name.
    unsigned eax, ebx, ecx, edx;
    constexpr unsigned AVX512_BF16 = 1 << 5;
    if (__builtin_cpu_supports("avx512bw") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx))
        return eax & AVX512_BF16;
#endif
    return 0;
}
