// A card for each role, with its workers.

import { byId, count, element, segment, update } from "./dom.js";

const cards = ["prefill", "decode", "unified"].map((role) => {
  const tally = element("span", "muted");
  const list = element("div", "list");
  const card = element("div", `card role ${role}`, element("div", "heading", element("h2", "", role), tally), list);
  byId("workers").append(card);
  return { role, card, tally, list };
});

const fact = (name, value) => element("div", "", element("dt", "", name), element("dd", "", value));

function facts({ state, tiers, prompt_tokens: promptTokens, cached_tokens: cachedTokens }) {
  const awaitingKv = Math.min(state.reserved_receives, state.running_requests);
  return element(
    "dl",
    "",
    fact("Running", count(state.running_requests - awaitingKv)),
    ...(awaitingKv ? [fact("Awaiting KV", count(awaitingKv))] : []),
    fact("Waiting", count(state.waiting_requests)),
    fact("Handoffs", count(state.sending_handoffs + state.receiving_handoffs)),
    fact("Cache hits", promptTokens ? `${Math.round((100 * cachedTokens) / promptTokens)}%` : "–"),
    ...(state.drafted_tokens
      ? [fact("Drafts accepted", `${Math.round((100 * state.accepted_tokens) / state.drafted_tokens)}%`)]
      : []),
    ...Object.entries(tiers).map(([name, tier]) => fact(`Hits from ${name}`, `${count(tier.hit_pages ?? 0)} pages`)),
  );
}

function pages({ used_pages: used, cached_pages: cached, total_pages: total }) {
  return [
    element("div", "bar", segment("", used / total), segment("cached", cached / total)),
    element("p", "pages", `${count(total)} pages: ${count(used)} in use, ${count(cached)} cached`),
  ];
}

function describe(worker) {
  const { problem, state } = worker;
  const health = problem ? "Out of rotation" : state.is_paused ? "Paused" : "Healthy";
  const status = element("span", health === "Healthy" ? "status" : "status bad", health);
  const made = element("div", "worker", element("div", "heading", element("span", "address", worker.url), status));
  if (problem) made.append(element("p", "bad", problem));
  if (state.total_pages) made.append(facts(worker), ...pages(state));
  return made;
}

export function showWorkers(workers) {
  for (const { role, card, tally, list } of cards) {
    const own = workers.filter((worker) => worker.role === role);
    card.hidden = !own.length;
    tally.textContent = `${own.filter((worker) => !worker.problem).length} of ${own.length} serving`;
    update(list, own.map(describe));
  }
}
