// The kernel for any processor: 128-bit vectors, which SSE2 and NEON both have.
#ifndef LANES
#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif
#include "exports.h"

// The widest build that this processor and operating system can run, in floats a vector.
// It lives here because only this build is safe to call before the answer is known.
EXPORT int fedpriv_widest_lanes() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}
