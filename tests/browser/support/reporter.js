// A reporter for Node's test runner. It adds skipped and failed tests to the logs that `cargo xtask test` sums up.

import { appendFileSync } from "node:fs";

function noteSkip({ name, skip }) {
  const why = typeof skip === "string" ? skip : "its test says so";
  appendFileSync(process.env.CORACLE_TEST_LOG, `${name} (JavaScript)\t${why}\n`);
}

function noteFailure({ name, details: { error } }) {
  if (error.failureType === "subtestsFailed") return;
  const place = /[\w-]+\.test\.js:\d+/.exec(error.cause?.stack)?.[0] ?? "JavaScript";
  appendFileSync(
    process.env.CORACLE_TEST_FAILURES,
    `${name} (${place}): ${error.message.replace(/\s+/g, " ")}\n`,
  );
}

export default async function report(events) {
  for await (const { type, data } of events) {
    if (type === "test:pass" && data.skip) noteSkip(data);
    if (type === "test:fail") noteFailure(data);
  }
}
