// The one matrix product, C = A B. It hands each finished vector of C to an epilogue, so that
// scaling, accumulating or an SGD step happens while the result is still in a register.
#pragma once
#include <algorithm>

#include "simd.h"

// A is read one float at a time, so any strides will do and transposing it is free.
struct Left {
    const float* data;
    Index row_stride, inner_stride;
};
inline Left rows_of(Rows rows) { return {rows.data, rows.stride, 1}; }
inline Left columns_of(Rows rows) { return {rows.data, 1, rows.stride}; }

// B is read in vectors. Its columns come in groups of LINE, `group_stride` floats apart.
struct Right {
    Right(Rows rows, Index group_stride = LINE)
        : data(rows.data), inner_stride(rows.stride), group_stride(group_stride) {}
    const float* data;
    Index inner_stride, group_stride;
};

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
        return {{groups[0], LINE}, groups.stride};
    }

    // B[k][j] = rows[j][k]
    Right from_columns(Rows rows, Index inner, Index columns) {
        const auto [data, stride] = rows;
        groups.resize(columns / LINE, inner * LINE);
        for (Index j = 0; j < columns; j += 4)
            for (Index k = 0; k < inner; k += 4)
                transpose_4x4(data + j * stride + k, stride,
                              groups[j / LINE] + k * LINE + j % LINE);
        return {{groups[0], LINE}, groups.stride};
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

// A block of C, counted in rows and in vectors.
struct Tile {
    Index row, rows, vector, vectors;
};

// Computes one tile with all of its sums in registers, in the smallest instance that fits it.
// Inlined into a caller, it would lose the registers that hold its addresses.
template <int ROWS, int VECTORS, class Epilogue>
__attribute__((noinline)) void multiply_tile(const Tile& tile, const Left& a, const Right& b,
                                             Index inner, const Epilogue& epilogue) {
    if constexpr (ROWS > 1)
        if (tile.rows < ROWS) return multiply_tile<ROWS - 1, VECTORS>(tile, a, b, inner, epilogue);
    if constexpr (VECTORS > 1)
        if (tile.vectors < VECTORS)
            return multiply_tile<ROWS, VECTORS - 1>(tile, a, b, inner, epilogue);

    const float* left = a.data + tile.row * a.row_stride;
    const float* right[VECTORS];
    for (int j = 0; j < VECTORS; ++j) {
        const std::size_t column = (tile.vector + j) * LANES;
        right[j] = b.data + column / LINE * b.group_stride + column % LINE;
    }
    Vec sums[ROWS][VECTORS] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < inner; ++k) {
        Vec row[VECTORS];
        for (int j = 0; j < VECTORS; ++j) row[j] = load(right[j] + k * b.inner_stride);
        for (int i = 0; i < ROWS; ++i) {
            const float factor = left[i * a.row_stride + k * a.inner_stride];
            for (int j = 0; j < VECTORS; ++j) sums[i][j] += factor * row[j];
        }
    }
    // Copies, because the compiler must assume that a store changes anything behind a reference.
    const Epilogue finish = epilogue;
    const Index first_row = tile.row, first_column = tile.vector * LANES;
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; ++j)
            finish(first_row + i, first_column + j * LANES, sums[i][j]);
}

// The size of the next piece when `remaining` is cut into pieces of at most `most`. The last
// two are evened out, since a very small tile cannot keep the multipliers busy.
inline Index next_piece(Index remaining, Index most) {
    if (remaining <= most) return remaining;
    return remaining < 2 * most ? (remaining + 1) / 2 : most;
}

// Calls finish(i, j, C[i][j : j + LANES]) for all of C [rows, columns] = A [rows, inner] B.
// Within a band of rows, each panel of B is reused from the first-level cache.
template <class Epilogue>
void multiply(Left a, Right b, Index rows, Index inner, Index columns, Epilogue finish) {
    constexpr Index BAND = 96;
    for (Index band = 0; band < rows; band += BAND) {
        const Index end = std::min(rows, band + BAND);
        Tile tile{};
        for (; tile.vector < columns / LANES; tile.vector += tile.vectors) {
            tile.vectors = next_piece(columns / LANES - tile.vector, TILE_VECTORS);
            for (tile.row = band; tile.row < end; tile.row += tile.rows) {
                tile.rows = next_piece(end - tile.row, TILE_ROWS);
                multiply_tile<TILE_ROWS, TILE_VECTORS>(tile, a, b, inner, finish);
            }
        }
    }
}

// The epilogue that stores C.
inline auto store_in(Matrix& out) {
    return [to = out[0], stride = out.stride](Index i, Index j, Vec sum) {
        store(to + i * stride + j, sum);
    };
}
