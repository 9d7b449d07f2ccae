// A live log that can be paused and searched.

import { $, $$, api } from "./dom.js";
import { follow } from "./stream.js";

const MAX_LINES = 2000;

function attach(viewer) {
  const [box, search, pause] = [".lines", "input", ".pause"].map((part) => $(part, viewer));
  const isPaused = () => pause.getAttribute("aria-pressed") === "true";
  let pending = [];
  let mustClear = false;

  function applySearch(rows) {
    const text = search.value.toLowerCase();
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(text);
    box.dataset.empty = text ? "No line matches." : "Nothing has been logged yet.";
  }

  function rowOf({ name, line }) {
    const row = document.createElement("div");
    if (name) row.append(Object.assign(document.createElement("span"), { textContent: name }));
    row.append(line || " ");
    return row;
  }

  function draw() {
    pause.textContent = isPaused() ? `Resume${pending.length ? ` (${pending.length} new)` : ""}` : "Pause";
    if (isPaused()) return;
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 30;
    const rows = pending.splice(0).map(rowOf);
    applySearch(rows);
    if (mustClear) box.replaceChildren();
    mustClear = false;
    box.append(...rows);
    while (box.childElementCount > MAX_LINES) box.firstChild.remove();
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  }

  search.addEventListener("input", () => applySearch(box.children));
  pause.addEventListener("click", () => {
    pause.setAttribute("aria-pressed", String(!isPaused()));
    draw();
  });
  follow(
    api(`logs?follow&lines=500&${viewer.dataset.query}`),
    ({ lines, is_first }) => {
      mustClear ||= is_first;
      pending = (is_first ? lines : pending.concat(lines)).slice(-MAX_LINES);
      draw();
    },
    () => (box.dataset.empty = "The log cannot be read just now."),
  );
}

$$(".log").forEach(attach);
