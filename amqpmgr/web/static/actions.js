// The buttons that change something. Progress and outcome show beside the button that was used.

import { $ } from "./dom.js";

const SHOWN_FOR = 8000;
const WORDS = {
  start: ["Starting", "Started"],
  stop: ["Stopping", "Stopped"],
  restart: ["Restarting", "Restarted"],
  copy: ["Copying", "Copied"],
  scale: ["Scaling", "Scaled"],
  reload: ["Reloading the config", "Reloaded the config"],
  "daemon/start": ["Starting the dispatcher", "Started the dispatcher"],
};
const timers = new WeakMap();

export function post(path, body = {}) {
  const headers = { "X-CSRF-Token": document.body.dataset.csrf, Accept: "application/x-ndjson" };
  return fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function* answers(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
  if (rest) yield JSON.parse(rest);
}

function show(outcome, text, tone = "") {
  clearTimeout(timers.get(outcome));
  outcome.textContent = text;
  outcome.className = `outcome ${tone}`;
  if (tone === "good") timers.set(outcome, setTimeout(() => show(outcome, ""), SHOWN_FOR));
}

function confirmed(title, text, details = "") {
  const dialog = $("#confirm");
  $("#confirm-title").textContent = `${title}?`;
  $("#confirm-text").textContent = text;
  $("#confirm-details").textContent = details;
  $("#confirm-yes").textContent = title;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}

async function confirmedPlan(outcome) {
  const answer = await (await fetch("api/plan")).json();
  if (answer.error) throw new Error(answer.error);
  const stale = answer.needs_new_daemon.map((key) => `only a new daemon applies ${key}`);
  if (answer.plan.length) {
    return confirmed("Reload config", "This is what will happen:", [...answer.plan, ...stale].join("\n"));
  }
  show(outcome, ["No program has changed in the config. To load new code, restart.", ...stale].join("\n"));
  return false;
}

function request(command, target, control) {
  if (command === "scale") return { program: target, count: control.elements?.count.value ?? "auto" };
  if (command === "copy") return { targets: [target], each_pool: true };
  return target ? { targets: [target] } : {};
}

async function act(control) {
  const command = control.dataset.do;
  const target = command === "reload" ? "" : (control.closest("[data-target]")?.dataset.target ?? "");
  const outcome = $(":scope > .outcome", control.closest("[data-scope]"));
  const [doing, done] = WORDS[command].map((words) => `${words} ${target}`.trim());
  try {
    if (command === "reload" && !(await confirmedPlan(outcome))) return;
    if (control.dataset.confirm && !(await confirmed(control.textContent, control.dataset.confirm))) return;
    const body = request(command, target, control);
    control.reset?.();
    show(outcome, `${doing}…`);
    for await (const answer of answers(await post(`api/${command}`, body))) {
      if (answer.error) throw new Error(answer.error);
      if (answer.ok) return show(outcome, [`✓ ${done}.`, ...(answer.result.notes ?? [])].join("\n"), "good");
      show(outcome, `${doing}… ${answer.progress}`);
    }
    throw new Error("The connection ended before the outcome was known.");
  } catch (error) {
    show(outcome, `✕ ${error.message}`, "bad");
  }
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-do]");
  if (button) act(button);
});
document.addEventListener("submit", (event) => {
  if (!event.target.dataset.do) return;
  event.preventDefault();
  act(event.target);
});
