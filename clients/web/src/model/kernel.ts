/** Local SGD in fedpriv's C++ kernel, built as WebAssembly. kernel.py is its twin. */
import { dimensions, sizes, sum, type Shape } from "./model";

/** One step's sequences. Both sides are laid out as [unroll, sequences]. */
export interface Batch {
  sequences: number;
  inputs: number[];
  targets: number[];
}

export interface Steps {
  learningRate: number;
  shrinkage: number;
  clipNorm: number; // between batches; infinite for none
  perLayer: boolean;
}

interface Exports {
  memory: WebAssembly.Memory;
  _initialize(): void;
  allocate(bytes: number): number;
  train(...numbers: number[]): void;
}

const LINE = 16; // the kernel needs the embedding and the state to be multiples of this

/** Return the trained weights minus `start`. */
export async function runKernel(
  module: WebAssembly.Module,
  shape: Shape,
  start: Float32Array,
  batches: Batch[],
  steps: Steps,
): Promise<Float32Array<ArrayBuffer>> {
  const kernel = await instantiate(module);
  const roundUp = (size: number) => Math.ceil(size / LINE) * LINE;
  // Units that are added with zero weights have zero outputs and gradients.
  const padded = { ...shape, embedding: roundUp(shape.embedding), state: roundUp(shape.state) };
  const places = positions(shape, padded);
  const weights = new Float32Array(sum(sizes(padded)));
  places.forEach((place, index) => (weights[place] = start[index]));

  const copy = (values: Float32Array | Int32Array) => {
    const address = kernel.allocate(values.byteLength) >>> 0;
    if (address === 0) throw new Error("There is not enough memory to train.");
    new Uint8Array(kernel.memory.buffer, address).set(new Uint8Array(values.buffer));
    return address;
  };
  const joined = (part: (batch: Batch) => number[]) => copy(new Int32Array(batches.flatMap(part)));
  const update = copy(new Float32Array(weights.length));
  kernel.train(
    ...[padded.vocabulary, padded.embedding, padded.state, padded.unroll, padded.input_scale],
    ...[copy(weights), update, joined((batch) => batch.inputs), joined((batch) => batch.targets)],
    ...[joined((batch) => [batch.sequences]), batches.length],
    ...[steps.learningRate, steps.shrinkage, steps.clipNorm, Number(steps.perLayer)],
  );
  const result = new Float32Array(kernel.memory.buffer, update, weights.length);
  // The kernel shrinks only between steps.
  return Float32Array.from(places, (place) => result[place] * steps.shrinkage);
}

async function instantiate(module: WebAssembly.Module): Promise<Exports> {
  // The C++ library calls the system only to report that it is aborting.
  const abort = () => {
    throw new Error("The kernel has aborted, probably for lack of memory.");
  };
  const system = WebAssembly.Module.imports(module).map(({ name }) => [name, abort] as const);
  const imports = { wasi_snapshot_preview1: Object.fromEntries(system) };
  const kernel = (await WebAssembly.instantiate(module, imports)).exports as unknown as Exports;
  kernel._initialize();
  return kernel;
}

/** Return where each of the model's coordinates lies in the padded model. */
function positions(shape: Shape, padded: Shape): Int32Array {
  const places = new Int32Array(sum(sizes(shape)));
  let [next, offset] = [0, 0];
  dimensions(shape).forEach(([gates, rows, columns], tensor) => {
    const [, height, width] = dimensions(padded)[tensor];
    for (let gate = 0; gate < gates; gate++) {
      for (let row = 0; row < rows; row++) {
        const first = offset + (gate * height + row) * width;
        for (let column = 0; column < columns; column++) places[next++] = first + column;
      }
    }
    offset += gates * height * width;
  });
  return places;
}
