// A server on the loopback interface: the example site, the tests' own scripts, and models.

import { once } from "node:events";
import { createReadStream, statSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { ROOT } from "./machine.js";

const TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".css": "text/css",
  ".wasm": "application/wasm",
};

/**
 * `folders` maps the start of a path to a folder. `server.faults` changes how it behaves:
 * `noRanges`, `noHead`, `noLength`, `isDown`, `missingStatus`, `pageForMissing`, `maxRange`,
 * `isOpen` to other sites, `redirectTo`, `weights` (a status or "silent"), and
 * `breakAt`, the byte of the weights before which the connection ends, `breaks` times. A browser drops what
 * it has not read by then, so the end waits until `reader`, a page, has set its `received` to that byte.
 * `intercept(request, response, path)` sees each request first, and may answer it or return another path.
 */
export async function serve(folders = {}) {
  const mounts = Object.entries({
    ...folders,
    "/tests/": join(ROOT, "tests/browser"),
    "/generated/": join(ROOT, "wasm/ts/generated"),
    "/fashion-mnist/": "/usr/share/datasets/fashion-mnist",
    "/": join(ROOT, "target/site"),
  });
  const state = { faults: {}, requests: [], weightBytes: 0 };

  function sendFile(request, response, file, { size, mtimeMs }) {
    const { faults } = state;
    const isWeights = file.endsWith(".safetensors");
    const range = !faults.noRanges && /^bytes=(\d+)-$/.exec(request.headers.range ?? "");
    const start = range ? Number(range[1]) : 0;
    const end = range ? Math.min(size, start + (faults.maxRange ?? size)) : size;
    if (range && start >= size) return response.writeHead(416).end();
    response.writeHead(range ? 206 : 200, {
      "content-type": TYPES[extname(file)] ?? "application/octet-stream",
      etag: `"${size}-${mtimeMs}"`,
      ...(range && { "content-range": `bytes ${start}-${end - 1}/${size}` }),
      ...(!faults.noLength && { "content-length": end - start }),
    });
    if (request.method === "HEAD" || end === start) return response.end();
    const breaks = isWeights && faults.breakAt < end && faults.breaks-- > 0;
    if (breaks && faults.breakAt <= start) return response.destroy();
    const stream = createReadStream(file, {
      start,
      end: (breaks ? faults.breakAt : end) - 1,
      highWaterMark: 1 << 20,
    });
    stream.on("data", (chunk) => {
      state.weightBytes += isWeights ? chunk.length : 0;
    });
    if (breaks)
      stream.on("end", async () => {
        await faults.reader.waitForFunction((bytes) => globalThis.received >= bytes, faults.breakAt);
        response.socket?.end();
      });
    response.on("close", () => stream.destroy());
    stream.pipe(response, { end: !breaks });
  }

  const server = createServer(async (request, response) => {
    let path = decodeURIComponent(new URL(request.url, "http://localhost").pathname);
    const { faults } = state;
    state.requests.push({ method: request.method, path, headers: request.headers });
    path = faults.intercept?.(request, response, path) ?? path;
    if (response.headersSent) return;
    if (request.method === "POST") {
      server.emit("report", JSON.parse(Buffer.concat(await request.toArray())));
      return response.end();
    }
    const [prefix, folder] = mounts.find(([start]) => path.startsWith(start));
    const isMounted = prefix in folders;
    if (isMounted && faults.isDown) return response.destroy();
    if (isMounted && path.endsWith(".safetensors") && faults.weights) {
      return faults.weights === "silent" ? undefined : response.writeHead(faults.weights).end();
    }
    if (faults.isOpen) response.setHeader("access-control-allow-origin", "*");
    if (isMounted && faults.redirectTo)
      return response.writeHead(302, { location: faults.redirectTo + path }).end();
    if (isMounted && faults.noHead && request.method === "HEAD") return response.writeHead(405).end();
    const file = join(folder, path.slice(prefix.length));
    const found = statSync(file, { throwIfNoEntry: false });
    if (found?.isFile()) return sendFile(request, response, file, found);
    if (path === "/blank" || faults.pageForMissing)
      return response.writeHead(200, { "content-type": "text/html" }).end("<!doctype html>");
    response.writeHead(path === "/favicon.ico" ? 204 : (faults.missingStatus ?? 404)).end();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return Object.assign(state, {
    url: `http://127.0.0.1:${server.address().port}`,
    /** What a page next posts. */
    report: async () => (await once(server, "report"))[0],
    close() {
      server.closeAllConnections();
      server.close();
    },
  });
}
