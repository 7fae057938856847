// Builds elements and formats numbers. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Gives `parent` these children, but keeps the nodes that it has wherever it can, so that a selection survives.
export function update(parent, children) {
  children.forEach((wanted, index) => {
    const present = parent.childNodes[index];
    if (!present) return parent.append(wanted);
    if (present.nodeName !== wanted.nodeName) return present.replaceWith(wanted);
    if (present.nodeType === Node.TEXT_NODE) {
      if (wanted.data.startsWith(present.data)) present.appendData(wanted.data.slice(present.length));
      else present.data = wanted.data;
      return;
    }
    [present.className, present.title] = [wanted.className, wanted.title];
    present.style.cssText = wanted.style.cssText;
    update(present, [...wanted.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// One piece of a bar, which takes `share` of its width.
export function segment(className, share) {
  const made = element("span", className);
  made.style.width = `${100 * share}%`;
  return made;
}

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 1) return `${Number(seconds.toFixed(seconds < 10 ? 2 : 1))} s`;
  return `${Number((1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}
