// Updates the page in place, so that focus, scroll and typed text stay as they are.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

// Returns the URL of an API path, for the node that this page shows.
export function api(path) {
  const { node } = document.body.dataset;
  return `api/${path}${node ? `${path.includes("?") ? "&" : "?"}node=${encodeURIComponent(node)}` : ""}`;
}

// Use this only for HTML from the server's templates, which escape everything.
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content.firstElementChild;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Changes `old` to equal `fresh`, reusing each child that has the same data-key or tag.
export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    // `hidden` and `open` are set in the browser, so the server's HTML never has them.
    if (name !== "hidden" && name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const keyOf = (node) => node.dataset?.key ?? node.nodeName;
  const reusable = new Map();
  for (const node of old.childNodes) {
    if (!reusable.has(keyOf(node))) reusable.set(keyOf(node), []);
    reusable.get(keyOf(node)).push(node);
  }
  const children = [...fresh.childNodes].map((node) => {
    const match = reusable.get(keyOf(node))?.shift();
    if (match) morph(match, node);
    return match ?? node;
  });
  arrange(old, children);
}

// Gives `parent` these children, in order. The focused one is not moved, or it would lose the focus.
export function arrange(parent, children) {
  const kept = new Set(children);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = null;
  for (const node of children.toReversed()) {
    if (node.parentNode === parent && node.contains(document.activeElement)) {
      while (node.nextSibling !== next) node.before(node.nextSibling);
    } else if (node.parentNode !== parent || node.nextSibling !== next) {
      parent.insertBefore(node, next);
    }
    next = node;
  }
}
