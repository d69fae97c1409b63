// Calls the Rust example `portable`.

import load, { train } from "rust/portable";
import { element, log, query, runWithLog } from "./page.js";

const picker = element<HTMLInputElement>("file");
const link = element<HTMLAnchorElement>("save");
let checkpoint: File | undefined;

function goOnFrom(file: File | undefined): Promise<void> {
  return runWithLog(async () => {
    await load();
    const bytes = (await train(query.get("device") ?? "auto", file, log)) as Uint8Array<ArrayBuffer>;
    checkpoint = new File([bytes], link.download);
    URL.revokeObjectURL(link.href);
    Object.assign(link, { href: URL.createObjectURL(checkpoint), hidden: false });
    return "Done. The native program can go on from this checkpoint.";
  });
}

element("run").addEventListener("click", () => goOnFrom(checkpoint));
element("open").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => goOnFrom(picker.files?.[0]));
