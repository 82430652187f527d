// The kernel for AVX-512: an 8 x 3 tile keeps its sums in 24 of the 32 registers.
#define LANES 16
#define TILE_ROWS 8
#define TILE_VECTORS 3
#include "exports.h"
