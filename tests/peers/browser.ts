// Headless Chromium, taken through some steps: browser.ts STEPS_JSON
// Prints one line of JSON: the `views` that `look` steps took, and all `complaints` of the pages.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium, type Page } from "playwright-core";

type Step =
  | { open: string }
  /** Signs in at authorization_server.ts. */
  | { account: string }
  /** Activates the first button or link whose name holds this text, with the keyboard. */
  | { press: string }
  | { screen: [width: number, height: number]; dark?: boolean }
  /** With SCREENSHOTS set to a folder, it saves a picture of this name there. */
  | { look: string };

const executablePath = (process.env.PATH ?? "")
  .split(delimiter)
  .map((folder) => join(folder, "chromium"))
  .find(existsSync);
if (!executablePath) throw new Error("`chromium` is not on the PATH; run tests/run");

/** The page's text, and which of its main parts can be seen both at its top and at its end. */
async function look(page: Page, name: string): Promise<object> {
  if (process.env.SCREENSHOTS) {
    await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
  }
  const layout = await page.evaluate(() => {
    const parts = [...document.querySelectorAll("h1, main header code, main button")];
    const isSeen = (part: Element): boolean => {
      const { left, right, top, bottom } = part.getBoundingClientRect();
      const at = (y: number) => part.contains(document.elementFromPoint((left + right) / 2, y));
      return at(top + 2) && at(bottom - 2);
    };
    const atTop = parts.filter(isSeen);
    scrollTo(0, document.body.scrollHeight);
    const inSight = atTop.filter(isSeen).map((part) => part.firstChild?.textContent?.trim());
    scrollTo(0, 0);
    return { in_sight: inSight, too_wide: document.documentElement.scrollWidth > innerWidth };
  });
  const text = await page.locator("body").innerText();
  return { url: page.url(), text: text.slice(0, 5000), ...layout };
}

async function press(page: Page, name: string): Promise<void> {
  const control = page.getByRole("button", { name }).or(page.getByRole("link", { name }));
  await Promise.all([page.waitForEvent("load"), control.first().press("Enter")]);
}

const steps: Step[] = JSON.parse(process.argv[2] ?? "[]");
// It can reach nothing but loopback.
const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE localhost"];
await using browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage({ viewport: { width: 390, height: 720 }, deviceScaleFactor: 2 });
page.setDefaultTimeout(90_000);

const views: object[] = [];
const complaints: string[] = [];
page.on("console", (message) => complaints.push(message.text()));
page.on("pageerror", (error) => complaints.push(error.message));

for (const step of steps) {
  if ("open" in step) await page.goto(step.open);
  if ("account" in step) {
    await page.getByLabel("Account").fill(step.account);
    await press(page, "Sign in");
  }
  if ("press" in step) await press(page, step.press);
  if ("screen" in step) {
    await page.setViewportSize({ width: step.screen[0], height: step.screen[1] });
    await page.emulateMedia({ colorScheme: step.dark ? "dark" : "light" });
  }
  if ("look" in step) views.push(await look(page, step.look));
}
console.log(JSON.stringify({ views, complaints }));
