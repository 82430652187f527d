// A trainable tensor during one user's training, and the SGD step on it.
#pragma once
#include <optional>

#include "matmul.h"

struct Tensor {
    Index rows, columns;
    const float* start;  // the round's model, shared by all users and never written
    const float* now;    // the current weights: `start` until the first step, then `out`
    float* out;          // the stepped weights; after the last step, the update instead
    double moved;        // |weights - start|^2 after the latest step

    Index size() const { return rows * columns; }
    const float* row(Index i) const { return now + i * columns; }
    Rows from(Index i) const { return {row(i), columns}; }

    // Starts a user, and returns the tensor's size.
    Index begin(const float* weights, float* update) {
        start = now = weights;
        out = update;
        return size();
    }

    // weights = start + factor * (weights - start)
    void shrink(float factor) {
        for (Index i = 0; i < size(); i += LANES) {
            const Vec origin = load(start + i);
            store(out + i, origin + factor * (load(out + i) - origin));
        }
    }
};

struct Step {
    float learning_rate;
    bool last;  // leave weights - start in `out`, which saves a sweep and its rounding

    // Steps one vector of a tensor, and returns its squared distance from the start.
    Vec apply(const Tensor& tensor, Index at, Vec gradient) const {
        const Vec origin = load(tensor.start + at);
        const Vec update = (load(tensor.now + at) - origin) - learning_rate * gradient;
        store(tensor.out + at, last ? update : origin + update);
        return update * update;
    }

    // For y = x W^T: dW = dy^T x, summed over tokens and never stored.
    void weight(Tensor& tensor, Rows d_output, Rows input, Index tokens) const {
        const Index band = std::min(BAND, tensor.rows) * tensor.columns;
        Vec moved{};
        multiply(columns_of(d_output), input, tensor.rows, tokens, tensor.columns,
                 [&moved, step = *this, tensor](Index i, Index j, Vec gradient) {
                     moved += step.apply(tensor, i * tensor.columns + j, gradient);
                 },
                 Ahead<2>{{tensor.out + band, tensor.start + band}, tensor.size()});
        finish(tensor, sum_lanes(moved));
    }

    // For y = ... + b: db = the sum of dy over tokens.
    void bias(Tensor& tensor, Matrix& d_output, Index tokens) const {
        Vec moved{};
        for (Index j = 0; j < tensor.columns; j += LANES) {
            Vec gradient{};
            for (Index n = 0; n < tokens; ++n) gradient += load(d_output[n] + j);
            moved += apply(tensor, j, gradient);
        }
        finish(tensor, sum_lanes(moved));
    }

    static void finish(Tensor& tensor, double moved) {
        tensor.moved = moved;
        tensor.now = tensor.out;
    }
};

// A weight matrix as the right side of a product. Every user's first step sees the round's own
// weights, so their packed copy is made once a round; for FedSGD that is the only step.
class PackedWeight {
public:
    explicit PackedWeight(bool transposed) : transposed(transposed) {}

    void forget() { of_start.reset(); }

    // The result may be in `scratch`, and then lasts until that is next used.
    Right get(const Tensor& weight, Packed& scratch) {
        if (weight.now != weight.start) return pack(weight, scratch);
        if (!of_start) of_start = pack(weight, kept);
        return *of_start;
    }

private:
    Right pack(const Tensor& w, Packed& into) const {
        return transposed ? into.from_columns(w.from(0), w.columns, w.rows)
                          : into.from_rows(w.from(0), w.rows, w.columns);
    }

    bool transposed;
    Packed kept;
    std::optional<Right> of_start;
};
