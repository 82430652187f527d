// Operands of bfloat16 products. The place of one float holds two neighbouring terms of an inner
// product, and one instruction multiplies both pairs and adds them to a float32 sum.
#pragma once
#include <immintrin.h>

#include "operands.h"

inline Index steps_for(Index terms) { return (terms + 1) / 2; }
inline Vec add_products(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

// Both vectors rounded to the nearest bfloat16, one after the other.
inline Vec rounded(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// The pairs (row[k], row[k + 1]), (row[k + 2], row[k + 3]), ... Past the last term are zeros.
inline Vec pairs_along(const float* row, Index terms, Index k) {
    if (k + 2 * LANES <= terms) return rounded(load(row + k), load(row + k + LANES));
    const std::uint32_t present = (1u << (terms - k)) - 1;
    return rounded(_mm512_maskz_loadu_ps(present, row + k),
                   _mm512_maskz_loadu_ps(present >> LANES, row + k + LANES));
}

// The pairs (rows[k][j], rows[k + 1][j]) for a vector of j. Past the last term are zeros.
inline Vec pairs_across(Rows rows, Index terms, Index k, Index j) {
    using Halves = std::int16_t __attribute__((vector_size(4 * LANES)));
    constexpr Halves IN_TURN = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const float* first = rows.data + k * rows.stride + j;
    const Vec both = rounded(load(first), k + 1 < terms ? load(first + rows.stride) : Vec{});
    return (Vec)_mm512_permutexvar_epi16((__m512i)IN_TURN, (__m512i)both);
}

// A copy of B in pairs, with each column group contiguous.
class Packed {
public:
    // B[k][j] = rows[k][j]
    Right from_rows(Rows rows, Index inner, Index columns) {
        groups.resize(columns / LINE, steps_for(inner) * LINE);
        float* const to = groups[0];
        const Index stride = groups.stride;
        for (Index k = 0; k < inner; k += 2)
            for (Index j = 0; j < columns; j += LINE)
                store(to + j / LINE * stride + k / 2 * LINE, pairs_across(rows, inner, k, j));
        return {to, LINE, stride};
    }

    // B[k][j] = rows[j][k]
    Right from_columns(Rows rows, Index inner, Index columns) {
        groups.resize(columns / LINE, round_up(steps_for(inner), LANES) * LINE);
        for (Index j = 0; j < columns; j += LINE)
            for (Index k = 0; k < inner; k += 2 * LANES) {
                Vec square[LANES];
                for (int i = 0; i < LANES; ++i)
                    square[i] = pairs_along(rows.data + (j + i) * rows.stride, inner, k);
                transpose(square);
                std::memcpy(groups[j / LINE] + k / 2 * LINE, square, sizeof square);
            }
        return {groups[0], LINE, groups.stride};
    }

private:
    // Each perfect shuffle rotates the bits of (row, lane) by one, so four swap row and lane.
    static void transpose(Vec (&square)[LANES]) {
        constexpr IntVec LOW = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
        for (int pass = 0; pass < 4; ++pass) {
            Vec shuffled[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; ++i)
                shuffled[i] = _mm512_permutex2var_ps(square[i / 2], (__m512i)(LOW + i % 2 * 8),
                                                     square[i / 2 + LANES / 2]);
            for (int i = 0; i < LANES; ++i) square[i] = shuffled[i];
        }
    }

    Matrix groups;
};

// A copy of A in pairs, which lasts until the next call.
inline Left as_left(Left a, Index rows, Index inner) {
    static thread_local Matrix copy;
    const bool along = a.inner_stride == 1;
    along ? copy.resize(rows, steps_for(inner)) : copy.resize(steps_for(inner), rows);
    float* const to = copy[0];
    const Index stride = copy.stride;
    if (along) {
        for (Index i = 0; i < rows; ++i)
            for (Index k = 0; k < inner; k += 2 * LANES)
                store(to + i * stride + k / 2, pairs_along(a.data + i * a.row_stride, inner, k));
        return rows_of({to, stride});
    }
    for (Index k = 0; k < inner; k += 2)
        for (Index i = 0; i < rows; i += LANES)
            store(to + k / 2 * stride + i, pairs_across({a.data, a.inner_stride}, inner, k, i));
    return columns_of({to, stride});
}

// Likewise for B.
inline Right as_right(Rows b, Index inner, Index columns) {
    static thread_local Packed copy;
    return copy.from_rows(b, inner, columns);
}
