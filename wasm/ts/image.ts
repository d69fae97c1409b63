import * as check from "./check.js";
import { tensor } from "./create.js";
import type { Device } from "./device.js";
import { CoracleError } from "./errors.js";
import { tidy } from "./scope.js";
import { checkTensor, type Tensor } from "./tensor.js";

export interface ImageOptions {
  /** Grey, RGB (the default) or RGBA. */
  channels?: 1 | 3 | 4;
  device?: Device;
}

function context(
  width: number,
  height: number,
): CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D | null {
  const settings: CanvasRenderingContext2DSettings = { willReadFrequently: true };
  if (typeof OffscreenCanvas === "function")
    return new OffscreenCanvas(width, height).getContext("2d", settings);
  if (typeof document !== "object") return null;
  const canvas: HTMLCanvasElement = Object.assign(document.createElement("canvas"), { width, height });
  return canvas.getContext("2d", settings);
}

function pixelsOf(source: CanvasImageSource): ImageData {
  // Images, videos and frames each name their own size differently.
  const sized = source as Partial<HTMLImageElement & HTMLVideoElement & VideoFrame>;
  const width = sized.naturalWidth ?? sized.videoWidth ?? sized.displayWidth ?? sized.width;
  const height = sized.naturalHeight ?? sized.videoHeight ?? sized.displayHeight ?? sized.height;
  if (typeof width !== "number" || typeof height !== "number")
    check.refuse("fromImage: its source", "an image or a canvas", source);
  if (!width || !height)
    throw new CoracleError("invalid", "fromImage: the image is empty, or has not loaded yet");
  const canvas = context(width, height);
  if (!canvas)
    throw new CoracleError("invalid", "fromImage: there is no canvas here; pass { data, width, height }");
  canvas.drawImage(source, 0, 0, width, height);
  return canvas.getImageData(0, 0, width, height);
}

/** The pixels of an image, canvas, video or `ImageData`, as `u8` [height, width, channels]. */
export function fromImage(
  source: CanvasImageSource | Pick<ImageData, "data" | "width" | "height">,
  options: ImageOptions = {},
): Tensor {
  check.options("fromImage", options, ["channels", "device"]);
  const { channels = 3, device } = options;
  if (![1, 3, 4].includes(channels)) check.refuse("fromImage: channels", "1, 3 or 4", channels);
  if (typeof source !== "object" || source === null)
    check.refuse("fromImage: its source", "an image or a canvas", source);
  const { data, width, height } = "data" in source ? source : pixelsOf(source);
  return tidy(() => {
    const rgba = tensor(data, { shape: [height, width, 4], device });
    if (channels > 1) return rgba.narrow(2, 0, channels);
    // ITU-R BT.601, as Pillow and torchvision have it.
    return rgba
      .mul(tensor([0.299, 0.587, 0.114, 0], { device }))
      .sum(2, { keepdim: true })
      .round()
      .to("u8");
  });
}

/**
 * Takes [height, width], or [height, width, channels] with 1, 3 or 4 channels. Floats and bools go
 * from 0 to 1, and integers from 0 to 255; what lies outside is clamped.
 */
export async function toImageData(image: Tensor): Promise<ImageData> {
  const [height, width, channels = 1] = checkTensor("toImageData: image", image).shape;
  if (!height || !width || image.ndim > 3 || ![1, 3, 4].includes(channels)) {
    throw new CoracleError(
      "invalid",
      `toImageData: ${image} is not [height, width] or [height, width, 1, 3 or 4]`,
    );
  }
  if (typeof ImageData !== "function")
    throw new CoracleError("invalid", "toImageData: there is no ImageData here");
  const scale = /f|bool/.test(image.dtype) ? 255 : 1;
  const [values, pixels] = [await image.data(), new ImageData(width, height)];
  for (let at = 0; at < pixels.data.length; at++) {
    const channel = at % 4;
    const value = values[(at >> 2) * channels + (channel % channels)] as number;
    pixels.data[at] = channel === 3 && channels < 4 ? 255 : value * scale;
  }
  return pixels;
}

/** Gives a canvas the size of an image as `toImageData` takes it, and draws that. */
export async function drawImage(image: Tensor, canvas: HTMLCanvasElement | OffscreenCanvas): Promise<void> {
  const target =
    (canvas as OffscreenCanvas | null)?.getContext?.("2d") ??
    check.refuse("drawImage: canvas", "a 2D canvas", canvas);
  const pixels = await toImageData(image);
  canvas.width = pixels.width;
  canvas.height = pixels.height;
  target.putImageData(pixels, 0, 0);
}
