// The kernel for AVX-512 with bfloat16 products: the same tile, two terms at a time.
#define BFLOAT16
#include "avx512.cpp"
