// The blocks of code in the README and the manual.

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "./machine.js";

const DOCS = readdirSync(join(ROOT, "docs")).filter((it) => it.endsWith(".md"));
export const PAGES = ["README.md", ...DOCS.map((it) => `docs/${it}`)];
/** The one page whose snippets are not for a browser. */
export const RUNTIMES_PAGE = "docs/javascript-runtimes.md";

export function blocksOf(page, language) {
  const block = new RegExp(`\`\`\`${language}\\r?\\n(.*?)\`\`\``, "gs");
  return Array.from(readFileSync(join(ROOT, page), "utf8").matchAll(block), (it) => it[1]);
}

export const snippetsOf = (page) => blocksOf(page, "js");
