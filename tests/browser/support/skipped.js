// A reporter for Node's test runner. It adds the skipped tests to the log that `cargo xtask test` sums up.

import { appendFileSync } from "node:fs";

export default async function report(events) {
  for await (const { type, data } of events) {
    if (type !== "test:pass" || !data.skip) continue;
    const why = typeof data.skip === "string" ? data.skip : "its test says so";
    appendFileSync(process.env.CORACLE_TEST_LOG, `${data.name} (JavaScript)\t${why}\n`);
  }
}
