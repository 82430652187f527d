// The LSTM and the projection of its state back to the embedding's size, as torch.nn has them.
//
// Tokens are ordered by time: token n = t * sequences + s. Every sequence starts from zero state.
#pragma once
#include "tensor.h"

class Lstm {
public:
    Tensor input_weight, state_weight, input_bias, state_bias;  // gate order: i, f, g, o
    Tensor projection_weight, projection_bias;

    void forget_start() {
        for (Packings* both : {&input_packed, &state_packed, &projection_packed}) {
            both->transposed.forget();
            both->upright.forget();
        }
    }

    // outputs [tokens, embedding] from inputs [tokens, embedding]
    void forward(Matrix& inputs, Index sequences, Index tokens, Matrix& outputs) {
        const Index embedding = input_weight.columns, state = state_weight.columns;
        gates.resize(tokens, 4 * state);
        // Row n of these holds what token n receives; what it produces is `sequences` rows on.
        for (Matrix* carried : {&cells, &states}) {
            carried->resize(sequences + tokens, state);
            carried->zero_rows(0, sequences);
        }

        // gates = x W_input^T + b_input + b_state, for all times at once
        multiply(rows_of(inputs.from(0)), input_packed.transposed.get(input_weight, packed), tokens,
                 embedding, 4 * state, [&](Index n, Index j, Vec sum) {
                     store(gates[n] + j, sum + load(input_bias.now + j) + load(state_bias.now + j));
                 });
        // gates += h_previous W_state^T, one time after another
        const Right recurrent = state_packed.transposed.get(state_weight, packed);
        for (Index first = 0; first < tokens; first += sequences) {
            if (first > 0)
                multiply(rows_of(states.from(first)), recurrent, sequences, state, 4 * state,
                         [&](Index s, Index j, Vec sum) {
                             store(gates[first + s] + j, load(gates[first + s] + j) + sum);
                         });
            for (Index n = first; n < first + sequences; ++n) advance_cell(n, n + sequences);
        }
        // outputs = h W_projection^T + b_projection
        multiply(rows_of(states.from(sequences)),
                 projection_packed.transposed.get(projection_weight, packed), tokens, state,
                 embedding, [&](Index n, Index j, Vec sum) {
                     store(outputs[n] + j, sum + load(projection_bias.now + j));
                 });
    }

    // Backpropagates d_outputs to d_inputs, stepping each tensor once its old value is not needed.
    void backward(Matrix& inputs, Index sequences, Index tokens, Matrix& d_outputs,
                  Matrix& d_inputs, Step step) {
        const Index embedding = input_weight.columns, state = state_weight.columns;
        d_states.resize(tokens, state);
        d_cells.resize(sequences, state);
        d_cells.zero_rows(0, sequences);

        multiply(rows_of(d_outputs.from(0)),
                 projection_packed.upright.get(projection_weight, packed), tokens, embedding, state,
                 store_in(d_states));
        const Right recurrent = state_packed.upright.get(state_weight, packed);
        for (Index first = tokens - sequences; first >= 0; first -= sequences) {
            for (Index s = 0; s < sequences; ++s)
                reverse_cell(first + s, first + s + sequences, d_cells[s]);
            if (first > 0)  // dh_previous += d_gates W_state
                multiply(rows_of(gates.from(first)), recurrent, sequences, 4 * state, state,
                         [&](Index s, Index j, Vec sum) {
                             float* to = d_states[first - sequences + s] + j;
                             store(to, load(to) + sum);
                         });
        }
        multiply(rows_of(gates.from(0)), input_packed.upright.get(input_weight, packed), tokens,
                 4 * state, embedding, store_in(d_inputs));

        step.weight(projection_weight, d_outputs.from(0), states.from(sequences), tokens);
        step.bias(projection_bias, d_outputs, tokens);
        step.weight(input_weight, gates.from(0), inputs.from(0), tokens);
        // The first time's tokens saw zero state, so they add nothing to this gradient.
        step.weight(state_weight, gates.from(sequences), states.from(sequences),
                    tokens - sequences);
        step.bias(input_bias, gates, tokens);
        step.bias(state_bias, gates, tokens);
    }

private:
    // c = f c_previous + i g;  h = o tanh(c).  Leaves the activated gates in gates[n].
    void advance_cell(Index n, Index next) {
        const Index state = state_weight.columns;
        for (Index j = 0; j < state; j += LANES) {
            float* gate = gates[n] + j;
            const Vec i = sigmoid(load(gate)), f = sigmoid(load(gate + state));
            const Vec g = hyperbolic_tangent(load(gate + 2 * state));
            const Vec o = sigmoid(load(gate + 3 * state));
            const Vec cell = f * load(cells[n] + j) + i * g;
            store(cells[next] + j, cell);
            store(states[next] + j, o * hyperbolic_tangent(cell));
            store_gates(gate, i, f, g, o);
        }
    }

    // dc += dh o (1 - tanh(c)^2);  dc_previous = dc f.
    // Replaces gates[n] by the gradient of the gates before their activations.
    void reverse_cell(Index n, Index next, float* d_cell) {
        const Index state = state_weight.columns;
        for (Index j = 0; j < state; j += LANES) {
            float* gate = gates[n] + j;
            const Vec i = load(gate), f = load(gate + state);
            const Vec g = load(gate + 2 * state), o = load(gate + 3 * state);
            const Vec squashed = hyperbolic_tangent(load(cells[next] + j));
            const Vec dh = load(d_states[n] + j);
            const Vec dc = load(d_cell + j) + dh * o * (1.f - squashed * squashed);
            store(d_cell + j, dc * f);
            store_gates(gate, dc * g * i * (1.f - i), dc * load(cells[n] + j) * f * (1.f - f),
                        dc * i * (1.f - g * g), dh * squashed * o * (1.f - o));
        }
    }

    void store_gates(float* gate, Vec i, Vec f, Vec g, Vec o) const {
        const Index state = state_weight.columns;
        store(gate, i);
        store(gate + state, f);
        store(gate + 2 * state, g);
        store(gate + 3 * state, o);
    }

    struct Packings {
        PackedWeight transposed{true}, upright{false};
    } input_packed, state_packed, projection_packed;
    Matrix gates, cells, states, d_states, d_cells;
    Packed packed;
};
