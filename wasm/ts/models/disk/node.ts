// The modules of Node that this folder needs. Only Node, Deno and Bun ever load it.

import { node } from "../../node.js";

/** @internal */
export const process = node as NodeJS.Process;
/** @internal */
export const crypto = process.getBuiltinModule("node:crypto");
/** @internal */
export const fs = process.getBuiltinModule("node:fs/promises");
/** @internal */
export const os = process.getBuiltinModule("node:os");
/** @internal */
export const path = process.getBuiltinModule("node:path");
/** @internal */
export const url = process.getBuiltinModule("node:url");
