// Operands of float32 products. They are multiplied where they lie, unless a caller packs them.
#pragma once
#include <algorithm>

#include "operands.h"

inline Index steps_for(Index terms) { return terms; }
inline Vec add_products(Vec sum, Vec a, Vec b) { return sum + a * b; }

inline Left as_left(Left a, Index, Index) { return a; }
inline Right as_right(Rows b, Index, Index) { return {b.data, b.stride, LINE}; }

// A copy of B with each column group contiguous, for a B that is large or stored transposed.
class Packed {
public:
    // B[k][j] = rows[k][j]
    Right from_rows(Rows rows, Index inner, Index columns) {
        const auto [data, stride] = rows;
        groups.resize(columns / LINE, inner * LINE);
        for (Index k = 0; k < inner; ++k)
            for (Index j = 0; j < columns; j += LINE)
                std::copy_n(data + k * stride + j, LINE, groups[j / LINE] + k * LINE);
        return {groups[0], LINE, groups.stride};
    }

    // B[k][j] = rows[j][k]
    Right from_columns(Rows rows, Index inner, Index columns) {
        const auto [data, stride] = rows;
        groups.resize(columns / LINE, inner * LINE);
        for (Index j = 0; j < columns; j += 4)
            for (Index k = 0; k < inner; k += 4)
                transpose_4x4(data + j * stride + k, stride,
                              groups[j / LINE] + k * LINE + j % LINE);
        return {groups[0], LINE, groups.stride};
    }

private:
    static void transpose_4x4(const float* from, Index stride, float* to) {
        using Quad = float __attribute__((vector_size(16)));
        Quad rows[4];
        for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], from + i * stride, sizeof(Quad));
        for (int i = 0; i < 4; ++i) {
            const Quad column = {rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
            std::memcpy(to + i * LINE, &column, sizeof column);
        }
    }

    Matrix groups;
};
