/** Suggesting the next word, or completing a half-typed one. */
import { tensors, type Model } from "./model";
import { FIRST_WORD, tokenize, Vocabulary } from "./tokens";

const CONTEXT_LETTERS = 2000;
const LONGEST_WORD = 100; // showing a vast one would hold up the page, and tell the server of it

/** Return the likeliest words that begin with the letters at the end of the text, if any. */
export function suggest(model: Model, text: string, count: number): string[] {
  // With one more letter, what is being typed is the last token, even after a space or "don'".
  const tokens = tokenize(text.slice(-CONTEXT_LETTERS) + "a");
  const typed = (tokens.at(-1) ?? "a").slice(0, -1);
  // The model never saw more than `unroll` words of context in training.
  const inputs = new Vocabulary(model.words).pairs(tokens).inputs.slice(-model.shape.unroll);
  const score = scorer(model, inputs);
  const fits = (word: string) => word.length <= LONGEST_WORD && word.startsWith(typed);
  return model.words
    .flatMap((word, place) => (fits(word) ? { word, logit: score(place) } : []))
    .sort((first, second) => second.logit - first.logit)
    .slice(0, count)
    .map(({ word }) => word);
}

/** Run the LSTM over the inputs, and return the logit of any word by its place. */
function scorer({ shape, weights }: Model, inputs: number[]): (place: number) => number {
  const [table, fromInput, fromState, inputBias, stateBias, projection, projectionBias] = tensors(
    shape,
    weights,
  );
  const embedded = (id: number) => {
    const row = table.subarray(id * shape.embedding, (id + 1) * shape.embedding);
    const norm = Math.max(Math.hypot(...row), 1e-12);
    return row.map((value) => value / norm);
  };
  let hidden = new Float32Array(shape.state);
  let cell = new Float32Array(shape.state);
  for (const id of inputs) {
    const input = embedded(id).map((value) => value * shape.input_scale);
    const [own, carried] = [
      affine(fromInput, input, inputBias),
      affine(fromState, hidden, stateBias),
    ];
    // The gates come in PyTorch's order: input, forget, cell, output.
    const gate = (kind: number, unit: number) =>
      own[kind * shape.state + unit] + carried[kind * shape.state + unit];
    cell = cell.map(
      (value, unit) =>
        sigmoid(gate(1, unit)) * value + sigmoid(gate(0, unit)) * Math.tanh(gate(2, unit)),
    );
    hidden = cell.map((value, unit) => sigmoid(gate(3, unit)) * Math.tanh(value));
  }
  const output = affine(projection, hidden, projectionBias);
  return (place) => dot(embedded(FIRST_WORD + place), 0, output);
}

const sigmoid = (value: number) => 1 / (1 + Math.exp(-value));

const affine = (matrix: Float32Array, vector: Float32Array, bias: Float32Array) =>
  bias.map((value, row) => value + dot(matrix, row * vector.length, vector));

const dot = (values: Float32Array, offset: number, vector: Float32Array) =>
  vector.reduce((total, value, place) => total + value * values[offset + place], 0);
