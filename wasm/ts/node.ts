// Node's modules, which Deno and Bun have too.

/** Unlike an import, `getBuiltinModule` is nothing that a bundler would follow. */
const { process } = globalThis as { process?: Partial<NodeJS.Process> };

/**
 * The process, or `undefined` in a browser.
 * @internal
 */
export const node = process?.getBuiltinModule ? (process as NodeJS.Process) : undefined;
