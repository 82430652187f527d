// The tied embedding: the input lookup, the softmax over the vocabulary, and their gradient.
//
// The model uses unit rows u_w = E_w / |E_w|. With p_n the LSTM's output for token n,
//     logit_wn = u_w . p_n + offset_w,    loss = the mean of -ln softmax(logit_n)[target_n].
// The table is the whole vocabulary or a sample of it. It is walked in cache-sized tiles, twice:
// score() finds dp, and step() finds dE and applies it.
#pragma once
#include <cmath>

#include "tensor.h"

constexpr std::int32_t PADDING = 0;  // a target that is not predicted

class Embedding {
public:
    Tensor table;
    const float* offsets;  // one for each row

    // inputs_n = scale * u[word_n]
    void look_up(const std::int32_t* words, Index tokens, float scale, Matrix& inputs) const {
        for (Index n = 0; n < tokens; ++n)
            copy_scaled(inputs[n], table.row(words[n]), scale * inverse_norm(words[n]), size());
    }

    // Finds d_outputs. `outputs` needs zero rows after the last token, up to a multiple of LINE.
    void score(Matrix& outputs, const std::int32_t* targets, Index tokens, Matrix& d_outputs) {
        const Index counted = tokens - std::count(targets, targets + tokens, PADDING);
        deferred.resize(table.rows, size());
        has_deferred.assign(table.rows, false);
        for (Index first = 0; first < tokens; first += block.tokens) {
            // Only one block's exponentials are kept, which bounds memory for any batch size.
            if (first > 0) defer_block();
            block = {outputs.from(first), std::min(BLOCK_TOKENS, tokens - first)};
            score_block(d_outputs, first);
            for (Index n = first; n < first + block.tokens; ++n) {
                // dlogit_wn = share (softmax_wn - [w = target_n])
                const float share = targets[n] == PADDING ? 0 : 1.f / counted;
                float& normaliser = normalisers[0][n - first];
                normaliser = share / normaliser;
                copy_scaled(d_outputs[n], d_outputs[n], normaliser, size());
                add_scaled(d_outputs[n], table.row(targets[n]), -share * inverse_norm(targets[n]),
                           size());
                defer(targets[n], outputs[n], -share);
            }
        }
    }

    // Adds du_word += factor * gradient, to be applied by step().
    void defer(Index word, const float* gradient, float factor) {
        add_scaled(deferred_row(word), gradient, factor * inverse_norm(word), size());
    }

    // With g_w = du_w / |E_w|:  dE_w = g_w - (g_w . E_w) E_w / |E_w|^2.
    void step(Step step) {
        double moved = 0;
        for (Index first = 0; first < table.rows; first += TILE_WORDS) {
            const Index words = tile_gradient(first);
            float radial[TILE_WORDS];
            for (Index w = 0; w < words; ++w) {
                const Index word = first + w;
                if (has_deferred[word]) add_scaled(gradients[w], deferred[word], 1, size());
                const float inverse = inverse_norms[word];
                radial[w] = dot(gradients[w], table.row(word), size()) * inverse * inverse;
            }
            const Tensor tensor = table;  // a copy, which stores cannot alias
            Vec tile_moved{};
            for (Index w = 0; w < words; ++w) {
                const float *gradient = gradients[w], *row = tensor.row(first + w);
                for (Index j = 0; j < tensor.columns; j += LANES)
                    tile_moved += step.apply(tensor, (first + w) * tensor.columns + j,
                                             load(gradient + j) - radial[w] * load(row + j));
            }
            moved += sum_lanes(tile_moved);
        }
        Step::finish(table, moved);
    }

private:
    static constexpr Index TILE_WORDS = 192, BLOCK_TOKENS = 10 * LINE;

    Index size() const { return table.columns; }

    // The number of words in the tile after the one that starts at `first`.
    Index next_words(Index first) const {
        return std::clamp<Index>(table.rows - first - TILE_WORDS, 0, TILE_WORDS);
    }

    float inverse_norm(Index word) const {
        const float* row = table.row(word);
        return 1 / std::max(std::sqrt(dot(row, row, size())), 1e-12f);
    }

    // An online softmax: with m_n the largest logit so far, it leaves
    //     exponentials_wn = e^(logit_wn - m_n) / |E_w|, at the m of w's tile, kept in `maxima`,
    //     normalisers_n = sum_w e^(logit_wn - m_n),  sums_n = sum_w e^(logit_wn - m_n) u_w.
    void score_block(Matrix& sums, Index first_token) {
        const Index columns = round_up(block.tokens, LINE);
        const Right outputs = packed.from_columns(block.outputs, size(), columns);
        inverse_norms.resize(table.rows);
        exponentials.resize(table.rows, columns);
        maxima.resize(table.rows / TILE_WORDS + 1, columns);
        normalisers.resize(1, columns);
        normalisers.zero_rows(0, 1);
        corrections.resize(1, columns);
        sums.zero_rows(first_token, block.tokens);

        for (Index first = 0; first < table.rows; first += TILE_WORDS) {
            const Index words = std::min(TILE_WORDS, table.rows - first);
            float* inverse = &inverse_norms[first];
            for (Index w = 0; w < words; ++w) inverse[w] = inverse_norm(first + w);
            multiply(
                rows_of(table.from(first)), outputs, words, size(), columns,
                [inverse, offset = offsets + first, to = exponentials[first],
                 stride = exponentials.stride](Index w, Index n, Vec sum) {
                    store(to + w * stride + n, sum * inverse[w] + offset[w]);
                },
                Ahead<1>{{exponentials[first + words]}, next_words(first) * exponentials.stride});
            exponentiate(first, words, columns);
            multiply(columns_of(exponentials.from(first)), table.from(first), block.tokens, words,
                     size(),
                     [correction = corrections[0], to = sums[first_token], stride = sums.stride](
                         Index n, Index j, Vec sum) {
                         float* at = to + n * stride + j;
                         store(at, load(at) * correction[n] + sum);
                     },
                     Ahead<1>{{table.row(first + words)}, next_words(first) * size()});
        }
    }

    // Turns one tile's logits into exponentials. `corrections` rescales sums to the new maxima.
    void exponentiate(Index first, Index words, Index columns) {
        const Index tile = first / TILE_WORDS, stride = exponentials.stride;
        const float* inverse = &inverse_norms[first];
        for (Index n = 0; n < columns; n += LANES) {
            float* logits = exponentials[first] + n;
            const Vec before = load(tile == 0 ? logits : maxima[tile - 1] + n);
            Vec maximum = before, total{};
            for (Index w = 0; w < words; ++w) maximum = larger(maximum, load(logits + w * stride));
            for (Index w = 0; w < words; ++w) {
                const Vec value = exponential(load(logits + w * stride) - maximum);
                total += value;
                store(logits + w * stride, value * inverse[w]);
            }
            const Vec correction = exponential(before - maximum);
            store(maxima[tile] + n, maximum);
            store(corrections[0] + n, correction);
            store(normalisers[0] + n, load(normalisers[0] + n) * correction + total);
        }
    }

    // gradients_w = sum_n share softmax_wn p_n / |E_w| for one tile; returns its number of words.
    Index tile_gradient(Index first) {
        const Index words = std::min(TILE_WORDS, table.rows - first);
        const float* maximum = maxima[first / TILE_WORDS];
        const float* final_maximum = maxima[(table.rows - 1) / TILE_WORDS];
        for (Index n = 0; n < block.tokens; n += LANES)
            store(corrections[0] + n, load(normalisers[0] + n) *
                                          exponential(load(maximum + n) - load(final_maximum + n)));
        scaled_outputs.resize(block.tokens, size());
        for (Index n = 0; n < block.tokens; ++n)
            copy_scaled(scaled_outputs[n], block.outputs.data + n * block.outputs.stride,
                        corrections[0][n], size());
        gradients.resize(words, size());
        multiply(rows_of(exponentials.from(first)), scaled_outputs.from(0), words, block.tokens,
                 size(), store_in(gradients),
                 Ahead<3>{{table.row(first), table.start + first * size(),
                           exponentials[first + words]},
                          words * size()});
        return words;
    }

    void defer_block() {
        for (Index first = 0; first < table.rows; first += TILE_WORDS) {
            const Index words = tile_gradient(first);
            for (Index w = 0; w < words; ++w)
                add_scaled(deferred_row(first + w), gradients[w], 1, size());
        }
    }

    float* deferred_row(Index word) {
        if (!has_deferred[word]) deferred.zero_rows(word, 1);
        has_deferred[word] = true;
        return deferred[word];
    }

    struct {
        Rows outputs;
        Index tokens;
    } block;  // the tokens whose exponentials are held
    Matrix exponentials, maxima, normalisers, corrections, scaled_outputs, gradients, deferred;
    std::vector<float> inverse_norms;
    std::vector<char> has_deferred;
    Packed packed;
};
