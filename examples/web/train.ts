// The training page.

import {
  CoracleError,
  compile,
  drawImage,
  init,
  loadCheckpoint,
  noGrad,
  optim,
  saveCheckpoint,
  type Tensor,
  tidy,
} from "coracle/graphs";
import { CLASSES, Images, Network } from "./fashion-mnist.js";
import { chosenDevice, element, onFilesPicked, query, show, showStatus, wrongFile } from "./page.js";

const BATCH_SIZE = Number(query.get("batch") ?? 32);
/** The learning rate falls over so many steps, and training then pauses by itself. */
const STEPS = Number(query.get("steps") ?? 2000);
const STEPS_PER_PREDICTION = 10;
const SHOWN_IMAGES = 12;

function plot(losses: readonly number[]): void {
  const [stride, width] = [Math.ceil(losses.length / 500), Math.max(losses.length - 1, 50)];
  const points = (values: readonly number[]) =>
    values
      .flatMap((loss, step) =>
        step % stride ? [] : `${24 + (372 * step) / width},${Math.max(200 - 70 * loss, 0)}`,
      )
      .join(" ");
  let average = 0;
  const trend = losses.map((loss, step) => {
    average += (loss - average) / Math.min(step + 1, 10);
    return average;
  });
  element("losses").setAttribute("points", points(losses));
  element("trend").setAttribute("points", points(trend));
}

/** Draws some images, and gives the function that labels them. */
async function gallery(network: Network, images: Images): Promise<() => Promise<void>> {
  const [pixels, labels] = images.batch(Array.from({ length: SHOWN_IMAGES }, (_, row) => row));
  const truths = (await labels.data()) as Int32Array;
  const captions: HTMLElement[] = [];
  for (const image of pixels.unbind()) {
    const item = element("predictions").appendChild(document.createElement("li"));
    const canvas = item.appendChild(document.createElement("canvas"));
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", CLASSES[truths[captions.length] ?? 0] ?? "");
    captions.push(item.appendChild(document.createElement("span")));
    await drawImage(image, canvas);
    image.dispose();
  }
  return async () => {
    const reading = tidy(() => noGrad(() => network.eval().forward(pixels).argmax(1)).data());
    network.train();
    for (const [at, guess] of (await reading).entries()) {
      const isRight = guess === truths[at];
      Object.assign(captions[at] ?? {}, {
        textContent: `${isRight ? "✓" : "✗"} ${CLASSES[guess]}`,
        className: isRight ? "" : "failed",
      });
    }
  };
}

function showFailure(error: Error): void {
  showStatus(error.message, true);
}

async function main(): Promise<void> {
  const device = await init({ device: chosenDevice });
  showStatus("Downloading the images (30 MB)…");
  const [training, unseen] = await Promise.all([Images.fetch("train"), Images.fetch("t10k")]);
  const network = new Network();
  const optimizer = new optim.AdamW(network.parameters(), {
    lr: 2e-3,
    schedule: { steps: STEPS, finalFactor: 0.1 },
  });
  const predict = await gallery(network, unseen);
  const losses: number[] = [];
  let [wantsToTrain, running] = [false, Promise.resolve()];

  const learn = compile(
    (pixels: Tensor, labels: Tensor) => {
      const loss = network.forward(pixels).crossEntropy(labels);
      loss.backward();
      return loss;
    },
    { state: network },
  );

  /** Learns from the next batch, and gives its loss. */
  async function step(): Promise<number> {
    const rows = Array.from(
      { length: BATCH_SIZE },
      (_, at) => (losses.length * BATCH_SIZE + at) % training.labels.length,
    );
    const [pixels, labels] = training.batch(rows);
    const loss = await learn.step(optimizer, pixels, labels);
    const reading = loss.item();
    for (const tensor of [pixels, labels, loss]) tensor.dispose();
    return reading;
  }

  async function train(): Promise<void> {
    let [speed, lastPause] = [0, performance.now()];
    while (wantsToTrain) {
      const started = performance.now();
      const loss = await step();
      speed += ((1000 * BATCH_SIZE) / (performance.now() - started) - speed) / 5;
      losses.push(loss);
      if (losses.length % STEPS_PER_PREDICTION === 0) await predict();
      show("step", losses.length);
      show("loss", loss.toFixed(3));
      show("speed", Math.round(speed));
      plot(losses);
      if (losses.length % STEPS === 0) setTraining(false);
      // The CPU device never waits, so the page needs a turn to draw.
      if (performance.now() - lastPause > 30) {
        await new Promise((resolve) => setTimeout(resolve));
        lastPause = performance.now();
      }
    }
  }

  function setTraining(isOn: boolean): void {
    wantsToTrain = isOn;
    show("toggle", isOn ? "Pause" : "Train");
  }

  /** One thing at a time, so that nothing sees half a step. */
  function inTurn(work: () => Promise<void>): Promise<void> {
    const done = running.then(work);
    running = done.catch(() => setTraining(false));
    return done;
  }

  async function save(): Promise<void> {
    const href = URL.createObjectURL(await saveCheckpoint(network));
    Object.assign(document.createElement("a"), { href, download: "fashion-mnist.safetensors" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async function open(file: File): Promise<void> {
    await loadCheckpoint(await file.arrayBuffer(), network).catch((error) => {
      const isUnreadable = error instanceof CoracleError && error.kind === "file";
      throw wrongFile(
        file,
        isUnreadable ? "is not a safetensors file" : "holds the weights of another network",
        error,
      );
    });
    await predict();
    showStatus(`Loaded ${file.name}.`);
  }

  /** Each action takes the place of the last one's message. */
  function act(trains: boolean, work: () => Promise<void>): void {
    showStatus(`Running on ${device}.`);
    setTraining(trains);
    inTurn(work).catch(showFailure);
  }
  element("toggle").addEventListener("click", () => act(!wantsToTrain, train));
  element("save").addEventListener("click", () => act(false, save));
  onFilesPicked(([file]) => act(false, () => open(file)));

  await predict();
  for (const id of ["toggle", "save", "open"]) element<HTMLButtonElement>(id).disabled = false;
  showStatus(`Running on ${device}.`);
}

main().catch(showFailure);
