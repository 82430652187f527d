/** Secret random draws, and waiting. */

/** Return a number from 0 up to 1 that nobody else can predict. */
export const draw = (): number => crypto.getRandomValues(new Uint32Array(1))[0] / 2 ** 32;

export function shuffled(count: number): number[] {
  const order = Array.from({ length: count }, (_, place) => place);
  for (let last = count - 1; last > 0; last--) {
    const other = Math.floor(draw() * (last + 1));
    [order[last], order[other]] = [order[other], order[last]];
  }
  return order;
}

export const sleep = (seconds: number): Promise<void> =>
  new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
