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

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function showConnection(text, isBad) {
  setText("connection", text);
  byId("connection").classList.toggle("bad", isBad);
}

function showHeadline({ stage, sentence }) {
  setText("bottleneck", sentence);
  byId("bottleneck").className = `card ${stage ?? ""}`;
}

function showSlo({ slo, within_slo_share: share }) {
  byId("slo").hidden = !slo;
  setText("slo-share", share === null ? "–" : `${Math.floor(1000 * share) / 10}%`);
  setText("slo-limits", ` of the last minute's requests were within ${slo}`);
}

function show(snapshot) {
  main.hidden = false;
  main.classList.remove("stale");
  setText("model", snapshot.model);
  showHeadline(snapshot.bottleneck);
  showSlo(snapshot);
  showPlots(snapshot.lately, snapshot.seconds);
  showWorkers(snapshot.workers);
  showRequests(snapshot.requests);
  const isOut = snapshot.bottleneck.stage === "outage";
  showConnection(`${isOut ? "Not serving" : "Live"} · v${snapshot.version}`, isOut);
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
      showConnection("Not answering", true);
      showHeadline({ stage: "outage", sentence: "The router is not answering, so the figures below are out of date." });
      main.classList.add("stale");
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

setUpChat();
refresh();
