// The kernel for AVX2 with FMA: a 6 x 2 tile keeps its sums in 12 of the 16 registers.
#define LANES 8
#define TILE_ROWS 6
#define TILE_VECTORS 2
#include "exports.h"
