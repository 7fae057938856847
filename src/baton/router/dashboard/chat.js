// The chat box. The conversation lives in this page alone.

import { call, events } from "./api.js";
import { byId, element, update } from "./dom.js";

const FENCE = /^[ \t]*```.*\n?/m;

const log = byId("messages");
const input = byId("chat-text");
let messages = [];
let answering = null; // the AbortController of the answer under way

// Each paragraph finds its own direction. What stands between fences is code, and runs from left to right.
function paragraphs(text, className = "") {
  return text.split(FENCE).flatMap((piece, index) => {
    if (!piece.trim()) return [];
    if (index % 2) return [element("pre", "", element("code", "", piece.replace(/\n$/, "")))];
    return [Object.assign(element("p", className, piece.replace(/^\n+|\n+$/g, "")), { dir: "auto" })];
  });
}

function say(className, text) {
  const bubble = element("div", `message ${className}`, ...paragraphs(text));
  log.append(bubble);
  log.scrollTop = log.scrollHeight;
  return bubble;
}

// The oldest turns give way when the model's context is full.
async function start(conversation, question, signal) {
  while (true) {
    try {
      return await call("v1/chat/completions", signal, { messages: [...conversation, question], stream: true });
    } catch (error) {
      if (!(conversation.length && error.message.includes("prompt is too long"))) throw error;
      conversation.splice(0, 2);
      say("note", "The context is full, so the model no longer sees the oldest turn.");
    }
  }
}

async function ask(content, signal) {
  const conversation = messages; // Clear replaces `messages`, and this turn is then discarded with the old list
  const question = { role: "user", content };
  say("user", content);
  const bubble = say("assistant", "");
  let [reasoning, answer, ending] = ["", "", null];
  try {
    const reply = await start(conversation, question, signal);
    log.append(bubble);
    for await (const event of events(reply)) {
      const { delta = {}, finish_reason: finishReason } = event.choices[0] ?? {};
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
      reasoning += delta.reasoning_content ?? "";
      answer += delta.content ?? "";
      update(bubble, [...paragraphs(reasoning, "muted"), ...paragraphs(answer)]);
      if (finishReason === "length") ending = ["note", "The answer was cut at the token limit."];
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    ending = signal.aborted ? ["note", "You stopped the answer."] : ["bad", error.message];
  }
  if (conversation !== messages) return;
  if (!bubble.textContent) bubble.remove();
  if (ending) say(...ending);
  if (answer) conversation.push(question, { role: "assistant", content: answer });
  else if (!input.value) input.value = content; // to be sent again
}

async function send() {
  const content = input.value.replace(/^\n+|\s+$/g, "");
  if (answering || !content) return; // what is typed during an answer stays in the box
  input.value = "";
  answering = new AbortController();
  [byId("chat-send").disabled, byId("chat-stop").hidden] = [true, false];
  await ask(content, answering.signal);
  answering = null;
  [byId("chat-send").disabled, byId("chat-stop").hidden] = [false, true];
}

export function setUpChat() {
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("chat-stop").addEventListener("click", () => answering?.abort());
  byId("chat-clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    log.replaceChildren();
  });
}
