// Asks the proxy every second, and shows its answer, its silence, or the form for the token.

import { ask, hasToken, Refusal, setToken } from "./api.js";
import { byId, h, render } from "./dom.js";
import { clock } from "./format.js";
import { showGraphs } from "./graphs.js";
import { showHistory } from "./history.js";
import { showNotices } from "./notices.js";
import { showPicture } from "./picture.js";
import { Samples } from "./rates.js";
import { showState, showSummary } from "./summary.js";
import { showTables } from "./tables.js";

const INTERVAL_MS = 1000;

const dashboard = byId("dashboard", HTMLElement);
const login = byId("login", HTMLFormElement);
const tokenField = byId("token", HTMLInputElement);
const pause = byId("pause", HTMLButtonElement);
const samples = new Samples();
let isPaused = false;
/** @type {number | null} */
let lastAnswer = null;

/** @param {Awaited<ReturnType<typeof ask>>} answer */
function showAnswer({ overview, events, unixMs }) {
  lastAnswer = Date.now();
  const rates = samples.add(overview, performance.now());
  if (isPaused) return;
  login.hidden = true;
  dashboard.hidden = pause.hidden = false;
  dashboard.classList.remove("stale");
  render("trouble");
  showSummary(overview.status);
  showNotices(overview.status, rates, events, unixMs);
  showGraphs(samples.points);
  showPicture(overview, rates);
  showTables(rates);
  showHistory(events);
}

/** @param {unknown} error */
function showTrouble(error) {
  setPaused(false);
  const isRefusal = error instanceof Refusal;
  const title = isRefusal ? `The proxy answers with ${error.status}: ${error.message}` : "The proxy is not answering";
  const since = lastAnswer === null || dashboard.hidden ? "" : ` What you see is from ${clock(lastAnswer)}.`;
  showState(isRefusal ? "refused" : "unreachable", "bad");
  render("trouble", h("p", { class: "notice bad" }, h("strong", {}, title), h("span", {}, `Trying again.${since}`)));
  dashboard.classList.add("stale");
  pause.hidden = true;
}

/** Ends when the reader has given one. */
async function askForToken() {
  setPaused(false);
  showState("locked", "");
  render("trouble");
  render("refusal", hasToken() && "That token is wrong.");
  tokenField.ariaInvalid = String(hasToken());
  setToken(null);
  dashboard.hidden = pause.hidden = true;
  login.hidden = false;
  tokenField.focus();
  await new Promise((resolve) => login.addEventListener("submit", resolve, { once: true }));
  setToken(tokenField.value.trim());
  login.reset();
  render("refusal");
}

/** @param {boolean} value */
function setPaused(value) {
  isPaused = value;
  pause.textContent = value ? "Resume" : "Pause";
  if (value) showState("display paused", "warn");
}

pause.addEventListener("click", () => setPaused(!isPaused));
login.addEventListener("submit", (event) => event.preventDefault());

for (;;) {
  const next = new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  try {
    // A fault in drawing is not the proxy's silence, so it goes to the browser's log.
    await ask().then(showAnswer, (error) => {
      samples.interrupt(performance.now());
      return error instanceof Refusal && error.status === 401 ? askForToken() : showTrouble(error);
    });
  } catch (error) {
    reportError(error);
  }
  await next;
}
