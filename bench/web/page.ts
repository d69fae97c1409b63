// Times the libraries in turns, and checks that their results agree.

import { LIBRARIES } from "./libraries.js";
import { type Library, type Run, WORK } from "./work.js";

const WARM_UP_RUNS = 3;
const ROUND_MS = 500;

async function time(run: Run): Promise<number> {
  const started = performance.now();
  let runs = 0;
  for (; performance.now() - started < ROUND_MS; runs++) await run();
  return (performance.now() - started) / runs;
}

async function warmUp(run: Run): Promise<ArrayLike<number>> {
  for (let count = 1; count < WARM_UP_RUNS; count++) await run();
  return run();
}

function median(values: number[]): number {
  return [...values].sort((a, b) => a - b)[values.length >> 1] ?? Number.NaN;
}

async function row(work: string, libraries: [string, Library][], rounds: number): Promise<string[]> {
  const entrants = [];
  let first: ArrayLike<number> | undefined;
  for (const [name, library] of libraries) {
    const run = await WORK[work]?.(library);
    entrants.push({ run, times: [] as number[] });
    if (!run) continue;
    const result = await warmUp(run);
    const want = first ?? result;
    first = want;
    const agrees = (value: number, at: number) => Math.abs(value - (result[at] ?? Number.NaN)) < 1e-3;
    if (!Array.from(want).every(agrees)) throw new Error(`${name} gives another result for ${work}`);
  }
  for (let round = 0; round < rounds; round++) {
    for (const { run, times } of entrants) if (run) times.push(await time(run));
  }
  const [ours = Number.NaN, ...peers] = entrants.map(({ times }) => median(times));
  const short = (value: number) => value.toFixed(value < 100 ? 1 : 0);
  const cells = entrants.map(({ run, times }) =>
    run ? `${short(median(times))} (${short(Math.min(...times))} to ${short(Math.max(...times))})` : "",
  );
  return [work, ...cells, (Math.min(...peers.filter(Number.isFinite)) / ours).toFixed(2)];
}

/** Prints a table of milliseconds. */
export async function benchmark(rounds: number, only: string): Promise<void> {
  const libraries: [string, Library][] = [];
  for (const [name, open] of Object.entries(LIBRARIES)) libraries.push([name, await open()]);
  const print = (cells: string[]) => console.info(`| ${cells.join(" | ")} |`);
  print(["ms", ...Object.keys(LIBRARIES), "Fastest peer / coracle"]);
  for (const work of Object.keys(WORK).filter((name) => name.includes(only)))
    print(await row(work, libraries, rounds));
}
