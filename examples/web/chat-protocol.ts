// The messages between the chat page and its worker.

import type { DeviceOptions, LayerResidency, Message } from "coracle/models";

export interface Settings {
  model: string;
  hubUrl: string | undefined;
  device: DeviceOptions["device"];
  budget: number;
}

export type Request =
  | { type: "load"; settings: Settings }
  | { type: "ask"; messages: Message[] }
  | { type: "stop" }
  | { type: "forget" };

export type Report =
  | { type: "progress"; file: string; done: number; total: number | undefined }
  | { type: "loaded"; device: string; cacheError: string | undefined; layers: LayerResidency[] }
  | {
      type: "piece";
      text: string;
      speed: number | undefined;
      peak: number;
      streamed: number;
      layers: LayerResidency[];
    }
  | { type: "answered"; dropped: number; isCut: boolean }
  | { type: "forgotten" }
  | { type: "failed"; message: string; isLoaded: boolean };
