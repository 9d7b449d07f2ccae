// Connects a page to the live stream.

import { post } from "./actions.js";
import "./charts.js";
import { $, $$, api, morph, setText } from "./dom.js";
import "./log.js";
import { hasPrograms, update } from "./programs.js";
import { follow } from "./stream.js";

const { body, title } = document;
const regions = $$("[data-refresh]");
let lastEvent;
let isRefreshing = false;
let isStale = false;

function filterEvents() {
  const text = $("#filter")?.value.toLowerCase();
  for (const row of $$("#events tr")) row.hidden = !row.textContent.toLowerCase().includes(text);
}

// Fetches this page again, and updates the regions that have data-refresh.
async function refresh() {
  isStale = true;
  if (isRefreshing || document.hidden || !regions.length) return;
  isRefreshing = true;
  try {
    while (isStale) {
      isStale = false;
      const html = await (await fetch(location.href)).text();
      const fresh = new DOMParser().parseFromString(html, "text/html");
      for (const region of regions) {
        const match = fresh.getElementById(region.id);
        if (match) morph(region, match);
      }
      filterEvents();
    }
  } catch {
    // The banner already says that the server is away.
  }
  isRefreshing = false;
}

function showConnection(away, isUnreachable) {
  const hasChanged = body.classList.contains("away") !== Boolean(away);
  body.classList.toggle("away", Boolean(away));
  body.classList.toggle("unreachable", isUnreachable);
  if (away) setText($("#away-title"), away.startsWith(`${body.dataset.node}:`) ? away : away[0].toUpperCase() + away.slice(1));
  else setText($("#away .outcome"), "");
  setText($("#pulse"), away ? "away" : "live");
  $("#pulse").className = `state ${away ? "bad" : "running"}`;
  if (hasChanged && !away && body.dataset.page === "missing") location.reload();
  else if (hasChanged && !isUnreachable) refresh();
}

function onMessage(message) {
  showConnection(message.away, false);
  document.title = message.away || message.problems ? `(!) ${title}` : title;
  if (hasPrograms && !message.away) update(message);
  if (message.last_event !== lastEvent && $("#events")) refresh();
  lastEvent = message.last_event;
}

async function isSignedOut() {
  const answer = await fetch("api/events?limit=0").catch(() => null);
  return answer?.status === 401;
}

// The sign-in form appears only once the server has refused this browser.
async function signOut() {
  const answer = await post("logout").then((response) => response.json()).catch(() => null);
  if (await isSignedOut()) return location.assign("login");
  const explanation = answer?.ok
    ? "The session has ended, but the console has not refused this browser. A proxy may be signing it in."
    : "The console did not answer. Try again.";
  setText($("#not-signed-out p"), answer?.error ?? explanation);
  $("#not-signed-out").hidden = false;
  $("#not-signed-out").scrollIntoView({ block: "center" });
}

async function onLost() {
  showConnection("The console cannot be reached, so what you see is out of date", true);
  if (await isSignedOut()) location.assign("login");
}

follow(api(hasPrograms ? "live?pieces" : "live"), onMessage, onLost);

const seconds = Number(regions[0]?.dataset.refresh);
if (seconds) setInterval(refresh, seconds * 1000);
document.addEventListener("changed", refresh);
if ($("#events")) $("#filter").addEventListener("input", filterEvents);

$("#sign-out").addEventListener("click", signOut);
document.addEventListener("keydown", (event) => {
  const search = $("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
