// Vectors of LANES floats, their elementary functions, and aligned scratch matrices.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

using Index = std::ptrdiff_t;
using Vec = float __attribute__((vector_size(4 * LANES)));
using IntVec = std::int32_t __attribute__((vector_size(4 * LANES)));

// Floats in a cache line. Every row that the kernel walks is a whole number of lines long.
constexpr Index LINE = 16;

inline Index pieces(Index count, Index unit) { return (count + unit - 1) / unit; }
inline Index round_up(Index count, Index unit) { return pieces(count, unit) * unit; }

inline Vec load(const float* from) {
    Vec vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

inline void store(float* to, Vec vector) { std::memcpy(to, &vector, sizeof vector); }
inline Vec splat(float value) { return value - Vec{}; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

inline float sum_lanes(Vec vector) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[LANES / 4];
    std::memcpy(quads, &vector, sizeof vector);
    for (int i = 1; i < LANES / 4; ++i) quads[0] += quads[i];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

inline float dot(const float* a, const float* b, Index size) {
    Vec sum{};
    for (Index i = 0; i < size; i += LANES) sum += load(a + i) * load(b + i);
    return sum_lanes(sum);
}

// to += factor * from
inline void add_scaled(float* to, const float* from, float factor, Index size) {
    for (Index i = 0; i < size; i += LANES) store(to + i, load(to + i) + factor * load(from + i));
}

// to = factor * from
inline void copy_scaled(float* to, const float* from, float factor, Index size) {
    for (Index i = 0; i < size; i += LANES) store(to + i, factor * load(from + i));
}

// Arguments of e^x stay within this, far from overflow and from slow subnormal results.
constexpr float EXP_LIMIT = 50;

// e^x = 2^n e^r, with n = round(x / ln 2) and a Taylor series for |r| <= ln(2) / 2.
// Needs x <= EXP_LIMIT. A NaN stays a NaN.
inline Vec exponential(Vec x) {
    constexpr float ROUNDER = 12582912.f + 127;  // adding it leaves n + 127 in the low bits
    x = larger(splat(-EXP_LIMIT), x);
    const Vec shifted = x * 1.44269504f + ROUNDER;
    const Vec n = shifted - ROUNDER;
    const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    Vec series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
    return series * (Vec)((IntVec)shifted << 23);
}

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(smaller(splat(EXP_LIMIT), -x))); }
inline Vec hyperbolic_tangent(Vec x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// A read-only view of a row-major matrix.
struct Rows {
    const float* data;
    Index stride;
};

// Scratch rows that start on cache lines. After resize() the content is unspecified.
class Matrix {
public:
    void resize(Index rows, Index columns) {
        // An odd number of lines a row spreads each column over all of the cache's sets.
        stride = (round_up(columns, LINE) / LINE | 1) * LINE;
        const auto needed = static_cast<std::size_t>(rows * stride / LINE + 1);
        if (needed > lines.size()) lines.resize(needed);
    }
    float* operator[](Index row) { return reinterpret_cast<float*>(lines.data()) + row * stride; }
    Rows from(Index row) { return {(*this)[row], stride}; }
    void zero_rows(Index first, Index count) {
        std::memset((*this)[first], 0, count * stride * sizeof(float));
    }
    Index stride = 0;

private:
    struct alignas(LINE * sizeof(float)) Line {
        float values[LINE];
    };
    std::vector<Line> lines;
};
