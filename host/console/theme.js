// Light or dark: the system's choice, until the reader makes the other one.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

const KEY = "amqplug-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const button = byId("theme", HTMLButtonElement);
let chosen = recall("localStorage", KEY);

const system = () => (systemIsDark.matches ? "dark" : "light");
const other = () => ((chosen ?? system()) === "dark" ? "light" : "dark");

function apply() {
  document.documentElement.dataset.theme = chosen ?? system();
  button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
}

button.addEventListener("click", () => {
  chosen = other() === system() ? null : other();
  remember("localStorage", KEY, chosen);
  apply();
});
systemIsDark.addEventListener("change", apply);
apply();
