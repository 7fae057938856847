// The chat box. The conversation lives in this page alone.

import { call, events } from "./api.js";
import { byId, element } from "./dom.js";

const MAX_TOKENS = 512;

const log = byId("messages");
let messages = [];
let answering = null; // the AbortController of the answer under way

function say(className, text) {
  const bubble = element("div", `message ${className}`, ...(text ? [text] : []));
  log.append(bubble);
  log.scrollTop = log.scrollHeight;
  return bubble;
}

async function ask(model, content, signal) {
  const conversation = messages; // Clear replaces `messages`, and this turn is then discarded with the old list
  const question = { role: "user", content };
  say("user", content);
  const bubble = say("assistant", "");
  let answer = "";
  try {
    const body = { model, messages: [...conversation, question], max_tokens: MAX_TOKENS, stream: true };
    for await (const event of events(await call("v1/chat/completions", signal, body))) {
      const delta = event.choices[0]?.delta ?? {};
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
      if (delta.reasoning_content) bubble.append(element("span", "muted", delta.reasoning_content));
      if (delta.content) bubble.append(delta.content);
      answer += delta.content ?? "";
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) say("bad", error.message);
  }
  if (answer) conversation.push(question, { role: "assistant", content: answer });
  if (!bubble.textContent) bubble.remove();
}

export function setUpChat(currentModel) {
  byId("chat-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (answering) return answering.abort();
    const content = byId("chat-text").value.trim();
    if (!content) return;
    event.target.reset();
    answering = new AbortController();
    byId("chat-send").textContent = "Stop";
    await ask(currentModel(), content, answering.signal);
    answering = null;
    byId("chat-send").textContent = "Send";
  });
  byId("chat-clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    log.replaceChildren();
  });
}
