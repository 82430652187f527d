// The kernel for browsers and Node, which clients/web/src/model/kernel.ts calls.
// Each turn has an instance of its own, so nothing is ever freed.
#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 2
#include <cstdlib>

#include "trainer.h"

#define EXPORT(name) extern "C" __attribute__((export_name(name)))

EXPORT("allocate") void* allocate(int bytes) {
    constexpr int LINE_BYTES = LINE * sizeof(float);
    return std::aligned_alloc(LINE_BYTES, round_up(bytes, LINE_BYTES));
}

// The arguments are the fields of Shape and of Job.
EXPORT("train")
void train(int vocabulary, int embedding, int state, int unroll, float input_scale,
           const float* start, float* update, const std::int32_t* inputs,
           const std::int32_t* targets, const std::int32_t* sequences, int batches,
           float learning_rate, float shrinkage, float clip_norm, bool per_layer) {
    Trainer trainer({vocabulary, embedding, state, unroll, input_scale});
    trainer.train({start, update, inputs, targets, sequences, batches, learning_rate, shrinkage,
                   clip_norm, per_layer, true},
                  nullptr);
}
