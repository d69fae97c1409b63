// What the tests of the pages share. With CORACLE_SCREENSHOTS, pictures go to that folder.

import assert from "node:assert/strict";
import { join } from "node:path";

/** Runs in the page. Text that is drawn smaller than 12 px, or is wider than its list item. */
function illegibleTexts() {
  const hasText = (it) => [...it.childNodes].some((node) => node instanceof Text && node.data.trim());
  const isTiny = (it) => Number.parseFloat(getComputedStyle(it).fontSize) * (it.getScreenCTM?.().a ?? 1) < 12;
  const sticksOut = (it) => it.closest("li")?.scrollWidth > it.closest("li")?.clientWidth;
  return [...document.querySelectorAll("body *")]
    .filter((it) => hasText(it) && it.checkVisibility() && (isTiny(it) || sticksOut(it)))
    .map((it) => it.textContent);
}

/** Checks that on a wide screen and a narrow phone nothing sticks out, all is legible, and a link leads to the index. */
export async function look(page, name, { hasIndex = true } = {}) {
  for (const [width, height] of [
    [1000, 680],
    [340, 740],
  ]) {
    await page.setViewportSize({ width, height });
    const folder = process.env.CORACLE_SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `${name}-${width}.png`), fullPage: true });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    assert.deepEqual(await page.evaluate(illegibleTexts), []);
    assert.equal(await page.isVisible('a[href="index.html"]'), hasIndex);
  }
}

export async function pressOn(page, id, key = "Enter") {
  await page.locator(`#${id}:enabled`).waitFor();
  for (let tabs = 0; (await page.evaluate(() => document.activeElement.id)) !== id; tabs++) {
    assert.ok(tabs < 20, `the keyboard does not reach ${id}`);
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press(key);
}

export async function untilStatus(page, pattern) {
  await page.locator("#status", { hasText: pattern }).or(page.locator("#status.failed")).waitFor();
  assert.match(await page.textContent("#status"), pattern);
}

/** The text of the error that a page shows. */
export function failureOn(page) {
  return page.textContent("#status.failed");
}
