// Polls the router once a second, while the page is visible and its API key is accepted.

import { call, hasKey, setKey } from "./api.js";
import { setUpChat } from "./chat.js";
import { byId } from "./dom.js";
import { showPlots } from "./plots.js";
import { showRequests } from "./requests.js";
import { showWorkers } from "./workers.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;

const main = document.querySelector("main");
let model = "";

function showConnection(text, isBad) {
  if (byId("connection").textContent !== text) byId("connection").textContent = text;
  byId("connection").classList.toggle("bad", isBad);
  main.classList.toggle("stale", isBad);
}

function show(snapshot) {
  main.hidden = false;
  model = snapshot.model;
  byId("model").textContent = model;
  byId("bottleneck").textContent = snapshot.bottleneck.sentence;
  byId("bottleneck").className = `card ${snapshot.bottleneck.stage ?? ""}`;
  showPlots(snapshot.lately, snapshot.seconds);
  showWorkers(snapshot.workers);
  showRequests(snapshot.requests);
  showConnection(`Live · v${snapshot.version}`, false);
}

function askForKey() {
  main.hidden = true;
  byId("key-form").hidden = false;
  byId("key-problem").textContent = hasKey() ? "The router refused that key." : "";
  byId("key").focus();
  showConnection("Locked", true);
}

async function refresh() {
  if (!document.hidden) {
    let snapshot = null;
    try {
      snapshot = await (await call("dashboard/data", AbortSignal.timeout(TIMEOUT_MS))).json();
    } catch (error) {
      if (error.status === 401) return askForKey();
      showConnection("The router is not answering", true);
    }
    if (snapshot) show(snapshot);
  }
  setTimeout(refresh, INTERVAL_MS);
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  refresh();
});

setUpChat(() => model);
refresh();
