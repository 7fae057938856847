// The latest requests, as bars on one scale.

import { byId, count, duration, element, segment } from "./dom.js";

const CLIENT_LEFT = 499;

function bar(request, longestS) {
  const stages = Object.entries(request.stages_s ?? {});
  const timedS = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  stages.push(["other", Math.max(request.total_s - timedS, 0)]);
  const made = element("div", "bar", ...stages.map(([name, seconds]) => segment(name, seconds / longestS)));
  const figures = stages.map(([name, seconds]) => `${name} ${duration(seconds)}`).join(", ");
  made.title = `${request.path}, ${request.is_split ? "split" : "on one worker"}: ${figures}`;
  made.setAttribute("role", "img");
  return made;
}

function outcome(request, longestS) {
  if (request.status === 200) return bar(request, longestS);
  if (request.status === CLIENT_LEFT) return element("span", "muted", "Cancelled");
  return element("span", "bad", `Failed with ${request.status}`);
}

function row(request, longestS) {
  const promptTokens = request.prompt_tokens === null ? "–" : count(request.prompt_tokens);
  return element(
    "tr",
    "",
    element("td", "muted", request.number),
    element("td", "", `${promptTokens} → ${count(request.output_tokens)}`),
    element("td", "wide", outcome(request, longestS)),
    element("td", "optional", duration(request.first_token_s)),
    element("td", "", duration(request.total_s)),
  );
}

let shown = null;

export function showRequests(requests) {
  const latest = JSON.stringify(requests);
  if (latest === shown) return; // or a tooltip would vanish each second
  shown = latest;
  const longestS = Math.max(...requests.filter((each) => each.status === 200).map((each) => each.total_s));
  const none = Object.assign(element("td", "muted", "No requests yet."), { colSpan: 5 });
  const rows = requests.length ? requests.map((request) => row(request, longestS)) : [element("tr", "", none)];
  byId("requests").replaceChildren(...rows);
}
