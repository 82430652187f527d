// The one matrix product, C = A B. It hands each finished vector of C to an epilogue, so that
// scaling, accumulating or an SGD step happens while the result is still in a register.
#pragma once
#include <algorithm>
#include <array>

#ifdef BFLOAT16
#include "pairs.h"
#else
#include "floats.h"
#endif

// Ranges of `size` floats that the caller needs next. A product fetches them into the cache
// a little at a time, while it is busy with the multipliers and leaves memory idle.
// Fetching is only a hint, so a range may run past the end of its array.
template <std::size_t RANGES>
struct Ahead {
    std::array<const float*, RANGES> starts;
    Index size;
};

// A block of C, counted in rows and in vectors.
struct Tile {
    Index row, rows, vector, vectors;
    Index fetched, fetch_stride;  // floats of each range ahead: before this tile, and in a step
};

// Computes one tile with all of its sums in registers, in the smallest instance that fits it.
// Inlined into a caller, it would lose the registers that hold its addresses.
template <int ROWS, int VECTORS, class Epilogue, std::size_t RANGES>
__attribute__((noinline)) void multiply_tile(const Tile& tile, const Left& a, const Right& b,
                                             Index steps, const Epilogue& epilogue,
                                             const Ahead<RANGES>& ahead) {
    if constexpr (ROWS > 1)
        if (tile.rows < ROWS)
            return multiply_tile<ROWS - 1, VECTORS>(tile, a, b, steps, epilogue, ahead);
    if constexpr (VECTORS > 1)
        if (tile.vectors < VECTORS)
            return multiply_tile<ROWS, VECTORS - 1>(tile, a, b, steps, epilogue, ahead);

    const float* left = a.data + tile.row * a.row_stride;
    const float* right[VECTORS];
    for (int j = 0; j < VECTORS; ++j) {
        const std::size_t column = (tile.vector + j) * LANES;
        right[j] = b.data + column / LINE * b.group_stride + column % LINE;
    }
    if constexpr (LANES < LINE)  // a narrow tile's step is too short to hide a fetch: do all now
        for (const float* start : ahead.starts)
            for (Index at = 0; at < steps * tile.fetch_stride; at += LINE)
                __builtin_prefetch(start + tile.fetched + at, 0, 2);
    Vec sums[ROWS][VECTORS] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < steps; ++k) {
        if constexpr (LANES == LINE)
            for (const float* start : ahead.starts)
                __builtin_prefetch(start + tile.fetched + k * tile.fetch_stride, 0, 2);
        Vec row[VECTORS];
        for (int j = 0; j < VECTORS; ++j) row[j] = load(right[j] + k * b.inner_stride);
        for (int i = 0; i < ROWS; ++i) {
            const Vec factor = splat(left[i * a.row_stride + k * a.inner_stride]);
            for (int j = 0; j < VECTORS; ++j) sums[i][j] = add_products(sums[i][j], factor, row[j]);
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

constexpr Index BAND = 96;  // rows of C

// Calls finish(i, j, C[i][j : j + LANES]) for all of C [rows, columns] = A [rows, inner] B.
// Within a band of rows, each panel of B is reused from the first-level cache.
template <class Epilogue, std::size_t RANGES = 0>
void multiply(Left a, Right b, Index rows, Index inner, Index columns, Epilogue finish,
              Ahead<RANGES> ahead = {}) {
    a = as_left(a, rows, inner);
    const Index steps = steps_for(inner);
    const Index tiles = pieces(rows, TILE_ROWS) * pieces(columns / LANES, TILE_VECTORS);
    Tile tile{};
    tile.fetch_stride = std::min(LINE, pieces(ahead.size, std::max<Index>(tiles * steps, 1)));
    for (Index band = 0; band < rows; band += BAND) {
        const Index end = std::min(rows, band + BAND);
        for (tile.vector = 0; tile.vector < columns / LANES; tile.vector += tile.vectors) {
            tile.vectors = next_piece(columns / LANES - tile.vector, TILE_VECTORS);
            for (tile.row = band; tile.row < end; tile.row += tile.rows) {
                tile.rows = next_piece(end - tile.row, TILE_ROWS);
                multiply_tile<TILE_ROWS, TILE_VECTORS>(tile, a, b, steps, finish, ahead);
                tile.fetched += steps * tile.fetch_stride;
            }
        }
    }
}

// The same, for a B that has not been packed.
template <class Epilogue, std::size_t RANGES = 0>
void multiply(Left a, Rows b, Index rows, Index inner, Index columns, Epilogue finish,
              Ahead<RANGES> ahead = {}) {
    multiply(a, as_right(b, inner, columns), rows, inner, columns, finish, ahead);
}

// The epilogue that stores C.
inline auto store_in(Matrix& out) {
    return [to = out[0], stride = out.stride](Index i, Index j, Vec sum) {
        store(to + i * stride + j, sum);
    };
}
