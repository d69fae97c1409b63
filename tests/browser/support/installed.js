// The package as users of Node, Deno and Bun get it: packed, and installed outside the checkout.

import { execFile, execFileSync } from "node:child_process";
import { cpSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { ROOT, temporaryFolder } from "./machine.js";

/** A new project with the scripts of `runtime/`, and a way to run one for the JSON that it prints. */
export function install(...others) {
  const project = temporaryFolder();
  const npm = (...words) => execFileSync("npm", words, { cwd: project, encoding: "utf8" }).trim();
  cpSync(join(ROOT, "tests/browser/runtime"), project, { recursive: true });
  writeFileSync(join(project, "package.json"), '{ "private": true, "type": "module" }');
  const packed = npm("pack", "--silent", join(ROOT, "wasm/pkg"));
  npm("install", "--no-audit", "--no-fund", "--ignore-scripts", `./${packed}`, ...others);
  return async ([program, ...words], { env, input, parse = JSON.parse } = {}) => {
    const running = promisify(execFile)(program, words, { cwd: project, env: { ...process.env, ...env } });
    running.child.stdin.end(input);
    const { stdout, stderr } = await running;
    return Object.defineProperty(parse(stdout), "stderr", { value: stderr });
  };
}
