// The messages between the chat page and its worker.

import type { DeviceOptions, LayerResidency, Message } from "coracle/models";

export interface Settings {
  /** A hub id or a URL, or files from the visitor's disk. */
  model: string | File[];
  hubUrl: string | undefined;
  device: DeviceOptions["device"];
  /** With `undefined`, the library chooses. */
  budget: number | undefined;
}

export type Request =
  | { type: "probe"; device: DeviceOptions["device"] }
  | { type: "look"; model: string; hubUrl: string | undefined }
  | { type: "load"; settings: Settings }
  | { type: "ask"; messages: Message[] }
  | { type: "stop" }
  | { type: "forget" };

export type Report =
  | { type: "probed"; isCpu: boolean }
  | { type: "cached"; model: string; bytes: number }
  | { type: "progress"; file: string; done: number; total: number | undefined }
  | {
      type: "loaded";
      device: string;
      cacheError: string | undefined;
      cachedBytes: number;
      layers: LayerResidency[];
    }
  | {
      type: "piece";
      text: string;
      speed: number | undefined;
      peak: number;
      streamed: number;
      layers: LayerResidency[];
    }
  | { type: "answered"; dropped: number; isCut: boolean }
  | { type: "abandoned" }
  | { type: "forgotten" }
  | { type: "failed"; message: string; isLoaded: boolean };
