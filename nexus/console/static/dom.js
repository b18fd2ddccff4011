// Builds and updates the page. A string only ever becomes a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "rect"]);

/**
 * Builds an element, as in `h("a.quiet", {href}, "text")`. Attributes are optional; false or null children are left out.
 * @returns {any}
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...rest.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Changes only what differs, so that focus, selection and scrolling survive a refresh. */
export function patch(parent, ...children) {
  patchChildren(parent, h("div", children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  for (const [index, fresh] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    // An element is not reused under another key, or a click that was meant for the old one would reach the new one.
    else if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) old.replaceWith(fresh);
    else if (fresh.nodeType !== Node.TEXT_NODE) patchElement(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue; // The reader decides what is open.
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  old.onclick = fresh.onclick;
  if ("drawing" in fresh) old.drawing = fresh.drawing;
  patchChildren(old, fresh);
}
