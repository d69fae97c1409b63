// Two servers that behave as huggingface.co and its storage do towards a page of another site.

import { readdirSync } from "node:fs";
import { serve } from "./server.js";

export const COMMIT = "c0ffee";
/** A page cannot read any other header of the hub's, but for the few that are always allowed. */
const EXPOSED =
  "X-Repo-Commit, X-Error-Code, ETag, Accept-Ranges, Content-Range, X-Linked-Size, X-Linked-ETag";

/** Answers a preflight, and says whether this was one. */
function allowOrigin(request, response, origin, exposed) {
  response.setHeader("access-control-allow-origin", origin);
  response.setHeader("access-control-expose-headers", exposed);
  if (request.method !== "OPTIONS") return false;
  const headers = request.headers["access-control-request-headers"] ?? "";
  response.writeHead(200, { "access-control-allow-headers": headers }).end();
  return true;
}

/**
 * `models` maps ids to folders, and those in `gated` want a token. A small file redirects within the
 * hub, and the weights to the storage, whose addresses are signed and good for one request.
 */
export async function serveHub(t, models, { gated = [] } = {}) {
  const mounts = Object.fromEntries(Object.entries(models).map(([id, folder]) => [`/files/${id}/`, folder]));
  const [hub, storage] = [await serve(mounts), await serve(mounts)];
  t.after(() => [hub, storage].map((it) => it.close()));
  const signatures = new Set();
  let signed = 0;

  storage.faults.intercept = (request, response) => {
    // After a redirect from a third site a browser sends the origin "null", which only "*" allows.
    if (allowOrigin(request, response, "*", "Accept-Ranges, Content-Range, ETag")) return;
    if (!signatures.delete(request.url.split("?signature=")[1])) response.writeHead(403).end();
  };

  hub.faults.intercept = (request, response, path) => {
    if (allowOrigin(request, response, request.headers.origin ?? "*", EXPOSED)) return;
    if (path.startsWith("/files/")) return void response.setHeader("x-repo-commit", COMMIT);
    const [, id, file] = /^(?:\/api\/models)?\/([^/]+\/[^/]+)(?:\/resolve\/\w+\/(.+))?/.exec(path) ?? [];
    const hasToken = Boolean(request.headers.authorization);
    const answer = (status, headers) => void response.writeHead(status, headers).end();
    if (!models[id]) return answer(hasToken ? 404 : 401);
    const files = readdirSync(models[id]);
    if (!file) {
      const siblings = files.map((rfilename) => ({ rfilename }));
      return void response.end(JSON.stringify({ sha: COMMIT, siblings }));
    }
    if (gated.includes(id) && !hasToken) return answer(401, { "x-error-code": "GatedRepo" });
    response.setHeader("x-repo-commit", COMMIT);
    if (!files.includes(file)) return answer(404, { "x-error-code": "EntryNotFound" });
    if (!file.endsWith(".safetensors")) return answer(307, { location: `/files/${id}/${file}` });
    signatures.add(String(++signed));
    answer(302, { location: `${storage.url}/files/${id}/${file}?signature=${signed}` });
  };
  return { hub, storage };
}
