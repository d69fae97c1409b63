// Calls the Rust example `portable`.

import load, { train } from "rust/portable";
import { element, log, missingWasm, onFilesPicked, query, runWithLog, wrongFile } from "./page.js";

const link = element<HTMLAnchorElement>("save");
let checkpoint: File | undefined;

function goOnFrom(file: File | undefined): Promise<void> {
  return runWithLog(async () => {
    await load().catch((error: Error) => Promise.reject(missingWasm(error.message)));
    let lines = 0;
    const say = (line: string) => {
      lines++;
      log(line);
    };
    const bytes = await train(query.get("device") ?? "auto", file, say).catch((error) => {
      // The program names its device, reads the checkpoint, and then reports each step.
      throw file && lines === 1 ? wrongFile(file, "is not a checkpoint of this program", error) : error;
    });
    checkpoint = new File([bytes as Uint8Array<ArrayBuffer>], link.download);
    URL.revokeObjectURL(link.href);
    Object.assign(link, { href: URL.createObjectURL(checkpoint), hidden: false });
    return "Done. The native program can go on from this checkpoint.";
  });
}

element("run").addEventListener("click", () => goOnFrom(checkpoint));
onFilesPicked(([file]) => goOnFrom(file));
