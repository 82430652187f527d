// Views of the two sides of a matrix product, C = A B.
#pragma once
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
    const float* data;
    Index inner_stride, group_stride;
};
