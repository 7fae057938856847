// The latest requests, as bars on one scale.

import { byId, count, duration, element, segment, update } from "./dom.js";

const CLIENT_LEFT = 499;

function bar(request, longestS) {
  const stages = Object.entries(request.stages_s ?? {});
  const timedS = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  stages.push(["other", Math.max(request.total_s - timedS, 0)]);
  const made = element("div", "bar", ...stages.map(([name, seconds]) => segment(name, seconds / longestS)));
  const figures = stages.map(([name, seconds]) => `${name} ${duration(seconds)}`).join(", ");
  const text = `${request.path}, ${request.is_split ? "split" : "on one worker"}: ${figures}`;
  const summary = element("summary", "", made);
  summary.title = text;
  return element("details", "", summary, element("p", "muted", text));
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

let shown = new Map(); // rows by request number; a row that stays keeps its focus, and stays open

export function showRequests(requests) {
  const longestS = Math.max(...requests.filter((each) => each.status === 200).map((each) => each.total_s));
  const none = Object.assign(element("td", "muted", "No requests yet."), { colSpan: 5 });
  const [body, earlier] = [byId("requests"), shown];
  shown = new Map(requests.map((request) => [request.number, earlier.get(request.number) ?? element("tr", "")]));
  const kept = new Set(shown.values());
  for (const each of [...body.children]) if (!kept.has(each)) each.remove();
  for (const request of requests) update(shown.get(request.number), [...row(request, longestS).childNodes]);
  body.prepend(...[...kept].filter((each) => !each.isConnected));
  if (!requests.length) body.append(element("tr", "", none));
}
