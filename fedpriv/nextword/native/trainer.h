// One user's local training: SGD over their batches, optionally clipped after each.
//
// Every scratch value is written before it is read, so nothing passes from one user to the next.
#pragma once
#include <array>

#include "lstm.h"
#include "words.h"

// These two are mirrored in kernel.py.
struct Shape {
    std::int64_t vocabulary, embedding, state, unroll;  // embedding and state are whole lines
    float input_scale;
};

struct Job {
    const float* start;             // the embedding, then Trainer::tensors()
    float* update;                  // receives the trained weights minus `start`
    const std::int32_t* inputs;     // batch after batch, each [unroll, sequences]
    const std::int32_t* targets;    // likewise
    const std::int32_t* sequences;  // of each batch
    std::int64_t batches;
    float learning_rate;
    float shrinkage;  // of the update between batches, for the L2 penalty; 1 for none
    float clip_norm;  // infinite for no clipping between batches
    bool per_layer;
    bool new_start;  // `start` differs from the last job's
};

class Trainer {
public:
    explicit Trainer(Shape shape) : shape(shape), all_words(embedding, shape.vocabulary) {
        const Index size = shape.embedding, state = shape.state;
        const Index dimensions[][2] = {{4 * state, size}, {4 * state, state}, {1, 4 * state},
                                       {1, 4 * state},    {size, state},      {1, size}};
        const auto* next = dimensions;
        for (Tensor* tensor : tensors()) {
            tensor->rows = (*next)[0];
            tensor->columns = (*next++)[1];
        }
        embedding.table.columns = size;
    }

    // With samples, the job's words are positions in their batch's sample, and the update holds
    // only `samples->rows` of the embedding.
    void train(const Job& job, const Samples* samples) {
        if (samples) sampled_words.samples = *samples;
        Words& words = samples ? static_cast<Words&>(sampled_words) : all_words;
        if (job.new_start) lstm.forget_start();
        const float* start = job.start + shape.vocabulary * shape.embedding;
        float* update = job.update + words.begin(job.start, job.update);
        Index offset = 0;
        for (Tensor* tensor : tensors()) offset += tensor->begin(start + offset, update + offset);

        Index first = 0;
        for (Index batch = 0; batch < job.batches; ++batch) {
            const Step step{job.learning_rate, batch == job.batches - 1};
            words.open_batch();
            train_batch(job.inputs + first, job.targets + first, job.sequences[batch], step);
            words.step(step);
            first += job.sequences[batch] * shape.unroll;
            // The last clip is the one that the guarantee rests on; fedpriv.privacy makes it.
            if (!step.last) clip(job, words);
        }
    }

private:
    static constexpr int LAYERS = 7;  // the embedding and the other tensors

    std::array<Tensor*, LAYERS - 1> tensors() {
        return {&lstm.input_weight, &lstm.state_weight,      &lstm.input_bias,
                &lstm.state_bias,   &lstm.projection_weight, &lstm.projection_bias};
    }

    // Steps the LSTM, and leaves the embedding ready for its step.
    void train_batch(const std::int32_t* words, const std::int32_t* targets, Index sequences,
                     Step step) {
        const Index tokens = sequences * shape.unroll;
        for (Matrix* matrix : {&inputs, &outputs, &d_inputs, &d_outputs})
            matrix->resize(tokens + LINE, shape.embedding);
        outputs.zero_rows(tokens, LINE);

        embedding.look_up(words, tokens, shape.input_scale, inputs);
        lstm.forward(inputs, sequences, tokens, outputs);
        embedding.score(outputs, targets, tokens, d_outputs);
        lstm.backward(inputs, sequences, tokens, d_outputs, d_inputs, step);
        for (Index n = 0; n < tokens; ++n)
            embedding.defer(words[n], d_inputs[n], shape.input_scale);
    }

    // weights = start + (weights - start) min(shrinkage, bound / |weights - start|)
    void clip(const Job& job, Words& words) {
        const double table_moved = words.moved();
        double total = table_moved;
        for (const Tensor* tensor : tensors()) total += tensor->moved;
        const auto limit = [&](auto& layer, double moved) {
            const double norm = std::sqrt(job.per_layer ? moved * LAYERS : total);
            if (norm * job.shrinkage > job.clip_norm)
                layer.shrink(job.clip_norm / norm);
            else if (job.shrinkage < 1)
                layer.shrink(job.shrinkage);
        };
        limit(words, table_moved);
        for (Tensor* tensor : tensors()) limit(*tensor, tensor->moved);
    }

    Shape shape;
    Embedding embedding;
    AllWords all_words;
    SampledWords sampled_words{embedding};
    Lstm lstm;
    Matrix inputs, outputs, d_inputs, d_outputs;
};
