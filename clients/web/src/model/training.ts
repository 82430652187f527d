/** One user's turn: from their text to a clipped update. */
import { shuffled } from "../chance";
import { runKernel, type Batch } from "./kernel";
import { tensors, type Model } from "./model";
import { PADDING, tokenize, Vocabulary } from "./tokens";

/** What the server asks of each user. The names are those of its instruction. */
export interface Recipe {
  client_lr: number;
  batch_size?: number; // without one, all sequences make one batch
  local_epochs: number;
  single_step: boolean;
  clip_every_batch: boolean;
  l2_penalty: number;
  clip_norm: number;
  mode: "flat" | "per-layer" | "adaptive" | "none";
  weight_cap?: number;
}

export interface Job {
  model: Model;
  recipe: Recipe;
  text: string;
}

export interface Trained {
  update: Float32Array<ArrayBuffer>;
  weight: number;
  within: boolean; // whether it needed no clipping
}

const MARGIN = 1 - 1e-6; // as in fedpriv/privacy/clipping.py

/** Train and clip. `order` gives the order of so many sequences in an epoch. */
export async function trainUpdate(
  kernel: WebAssembly.Module,
  { model, recipe, text }: Job,
  order: (sequences: number) => number[] = shuffled,
): Promise<Trained> {
  const pairs = new Vocabulary(model.words).pairs(tokenize(text));
  if (pairs.targets.length < Math.max(model.least, 1)) {
    throw new Error(`This run needs at least ${Math.max(model.least, 1)} words of a user.`);
  }
  const words = Math.min(pairs.targets.length, model.most);
  const { unroll } = model.shape;
  const batch = (rows: number[]): Batch => {
    const side = (ids: number[]) =>
      Array.from({ length: unroll * rows.length }, (_, place) => {
        const word = rows[place % rows.length] * unroll + Math.floor(place / rows.length);
        return word < words ? ids[word] : PADDING;
      });
    return { sequences: rows.length, inputs: side(pairs.inputs), targets: side(pairs.targets) };
  };
  const batches = stepRows(Math.ceil(words / unroll), recipe, order).map(batch);
  const update = await runKernel(kernel, model.shape, model.weights, batches, {
    learningRate: recipe.client_lr,
    shrinkage: 1 / (1 + recipe.client_lr * recipe.l2_penalty),
    clipNorm: recipe.clip_every_batch ? recipe.clip_norm : Infinity,
    perLayer: recipe.mode === "per-layer",
  });
  const parts = recipe.mode === "per-layer" ? tensors(model.shape, update) : [update];
  const within = clip(parts, recipe.mode === "none" ? Infinity : recipe.clip_norm);
  return { update, within, weight: Math.min(words / (recipe.weight_cap ?? words), 1) };
}

function stepRows(count: number, recipe: Recipe, order: (count: number) => number[]): number[][] {
  const size = Math.max(recipe.batch_size ?? count, 1);
  const steps = [];
  for (let epoch = 0; epoch < Math.max(recipe.local_epochs, 1); epoch++) {
    const rows = order(count);
    for (let first = 0; first < count; first += size) steps.push(rows.slice(first, first + size));
  }
  return recipe.single_step ? steps.slice(0, 1) : steps;
}

/** Scale each part in place to its equal share of the bound, and say whether none needed that. */
function clip(parts: Float32Array[], clipNorm: number): boolean {
  const limit = (MARGIN * clipNorm) / Math.sqrt(parts.length);
  let within = true;
  for (const part of parts) {
    const norm = Math.sqrt(part.reduce((total, value) => total + value * value, 0));
    if (!Number.isFinite(norm) || !(limit > 0)) throw new Error("Training gave no usable update.");
    if (norm > limit) {
      part.forEach((value, place) => (part[place] = (value * limit) / norm));
      within = false;
    }
  }
  return within;
}
