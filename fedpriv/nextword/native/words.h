// The words that a batch's softmax covers, and how the embedding's update is kept for them.
#pragma once
#include "embedding.h"

class Words {
public:
    // Starts a user. Returns how many floats of `update` the embedding takes.
    virtual Index begin(const float* start, float* update) = 0;
    // Gives the embedding the table and the offsets of the next batch.
    virtual void open_batch() = 0;
    // Applies that batch's gradient.
    virtual void step(Step step) = 0;
    // |update|^2
    virtual double moved() const = 0;
    // update *= factor
    virtual void shrink(float factor) = 0;
};

// The full softmax. Every row changes, so the embedding is a tensor like any other.
class AllWords final : public Words {
public:
    AllWords(Embedding& embedding, Index vocabulary) : embedding(embedding), zeros(vocabulary) {}

    Index begin(const float* start, float* update) override {
        embedding.table.rows = zeros.size();
        embedding.offsets = zeros.data();
        return embedding.table.begin(start, update);
    }
    void open_batch() override {}
    void step(Step step) override { embedding.step(step); }
    double moved() const override { return embedding.table.moved; }
    void shrink(float factor) override { embedding.table.shrink(factor); }

private:
    Embedding& embedding;
    std::vector<float> zeros;
};

// The samples of one user's batches, mirrored in kernel.py.
struct Samples {
    std::int64_t row_count;
    const std::int32_t* rows;       // the words that any of them holds
    const std::int32_t* sizes;      // of each sample
    const std::int32_t* positions;  // sample after sample: its words, as positions in `rows`
    const float* offsets;           // likewise: what is added to each word's logit
};

// The sampled softmax. The update holds only the sampled rows, and each batch works on a
// contiguous copy of its own. No work grows with the vocabulary.
class SampledWords final : public Words {
public:
    explicit SampledWords(Embedding& embedding) : embedding(embedding) {}

    Samples samples;  // set before begin(), and used up batch by batch

    Index begin(const float* table, float* update) override {
        start = table;
        changes = update;
        squares.assign(samples.row_count, UNTOUCHED);
        return samples.row_count * size();
    }

    // copy_w = start_w + change_w
    void open_batch() override {
        const Index words = *samples.sizes;
        copy.resize(1, words * size());
        for (Index w = 0; w < words; ++w) {
            const Index position = samples.positions[w];
            float* row = copy[0] + w * size();
            copy_scaled(row, start + samples.rows[position] * size(), 1, size());
            if (squares[position] != UNTOUCHED) add_scaled(row, change(position), 1, size());
        }
        embedding.table.rows = words;
        embedding.table.begin(copy[0], copy[0]);
        embedding.offsets = samples.offsets;
    }

    // change_w -= learning_rate * gradient_w
    void step(Step step) override {
        embedding.step({step.learning_rate, /*last=*/true});  // leaves just the step in the copy
        const Index words = *samples.sizes++;
        for (Index w = 0; w < words; ++w) {
            const Index position = samples.positions[w];
            float* row = change(position);
            if (squares[position] == UNTOUCHED)
                copy_scaled(row, copy[0] + w * size(), 1, size());
            else
                add_scaled(row, copy[0] + w * size(), 1, size());
            squares[position] = dot(row, row, size());
        }
        samples.positions += words;
        samples.offsets += words;
    }

    double moved() const override {
        double total = 0;
        for (float square : squares) total += square == UNTOUCHED ? 0 : square;
        return total;
    }

    void shrink(float factor) override {
        for (Index position = 0; position < samples.row_count; ++position) {
            if (squares[position] == UNTOUCHED) continue;
            copy_scaled(change(position), change(position), factor, size());
            squares[position] *= factor * factor;
        }
    }

private:
    static constexpr float UNTOUCHED = -1;  // marks a row of `changes` that is yet to be written

    Index size() const { return embedding.table.columns; }
    float* change(Index position) const { return changes + position * size(); }

    Embedding& embedding;
    const float* start;
    float* changes;
    std::vector<float> squares;  // |change|^2 of each row
    Matrix copy;
};
