/** The next-word model, as the server describes it. fedpriv/nextword/shape.py is its twin. */

export interface Shape {
  vocabulary: number; // ids, the special ones included
  embedding: number;
  state: number;
  unroll: number;
  input_scale: number;
}

export interface Description {
  shape: Shape;
  words: string[];
  least: number; // words that a user needs
  most: number; // and the most that they train on
}

export interface Model extends Description {
  weights: Float32Array; // all tensors, one after another
}

const MOST_PARAMETERS = 50_000_000;

/** Return each tensor's [gates, rows, columns], in their order. */
export function dimensions({ vocabulary, embedding, state }: Shape): number[][] {
  return [
    [1, vocabulary, embedding],
    [4, state, embedding],
    [4, state, state],
    [4, 1, state],
    [4, 1, state],
    [1, embedding, state],
    [1, 1, embedding],
  ];
}

export const sizes = (shape: Shape): number[] =>
  dimensions(shape).map(([gates, rows, columns]) => gates * rows * columns);

export const sum = (numbers: number[]): number => numbers.reduce((total, one) => total + one, 0);

/** Return a view of each tensor in a flat vector. */
export function tensors(shape: Shape, flat: Float32Array): Float32Array[] {
  let offset = 0;
  return sizes(shape).map((size) => flat.subarray(offset, (offset += size)));
}

/** Read the server's description, or throw if it is of a model that this client cannot train. */
export function readDescription(task: unknown): Description {
  const facts = JSON.parse(typeof task === "string" && task ? task : "{}") as Description & {
    language?: string;
  };
  if (facts.language !== "en" || !facts.shape) {
    throw new Error("This client trains only the next-word model for English.");
  }
  const { vocabulary, embedding, state, unroll } = facts.shape;
  const counts = [vocabulary, embedding, state, unroll, facts.most];
  if (
    !counts.every((count) => Number.isInteger(count) && count > 0) ||
    vocabulary !== facts.words.length + 3 ||
    sum(sizes(facts.shape)) > MOST_PARAMETERS
  ) {
    throw new Error("The server's model is too large for this client, or wrongly described.");
  }
  return facts;
}
