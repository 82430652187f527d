// Prints one core's float32 peak in GFLOP/s: multiply-adds on registers, and nothing else.
#include <chrono>
#include <cstdio>

#if defined(__AVX512F__)
using Vec = float __attribute__((vector_size(64)));
#elif defined(__AVX2__)
using Vec = float __attribute__((vector_size(32)));
#else
using Vec = float __attribute__((vector_size(16)));
#endif

int main(int count, char**) {
    constexpr long CHAINS = 12, STEPS = 200'000'000;  // enough chains to hide the latency
    const Vec factor = Vec{} + 0.5f * count, term = Vec{} + 0.25f * count;
    Vec sums[CHAINS];
    for (int i = 0; i < CHAINS; ++i) sums[i] = Vec{} + float(i);
    const auto began = std::chrono::steady_clock::now();
    for (long step = 0; step < STEPS; ++step)
#pragma GCC unroll 12
        for (Vec& sum : sums) sum = sum * factor + term;
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    float kept = 0;  // printed, so that the loop cannot be optimised away
    for (Vec sum : sums) kept += sum[0];
    std::printf("%f %f\n", 2.0 * CHAINS * STEPS * sizeof(Vec) / 4 / seconds.count() / 1e9, kept);
}
