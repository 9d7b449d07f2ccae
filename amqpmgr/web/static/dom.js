// Updates the page in place, so that focus, scroll and typed text stay as they are.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

// An address in the API, for the node that this page shows.
export function api(path) {
  const { node } = document.body.dataset;
  return `api/${path}${node ? `${path.includes("?") ? "&" : "?"}node=${encodeURIComponent(node)}` : ""}`;
}

// For HTML from our own templates only; those have escaped everything in it.
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content.firstElementChild;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    // These two are the viewer's to set, and the server never does.
    if (name !== "hidden" && name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const kindOf = (node) => node.dataset?.key ?? node.nodeName;
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(kindOf(node))) spare.set(kindOf(node), []);
    spare.get(kindOf(node)).push(node);
  }
  const children = [...fresh.childNodes].map((node) => {
    const twin = spare.get(kindOf(node))?.shift();
    if (twin) morph(twin, node);
    return twin ?? node;
  });
  arrange(old, children);
}

// Makes these the children. The one that has the focus never moves, since that would drop it.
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
