// Builds elements, and updates them in place. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onpointermove", "onpointerleave"];

/** h("a.button.small", { href }, "text", ...). A child that is false, null or "" is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") {
      for (const [property, setting] of Object.entries(value)) element.style.setProperty(property, setting);
    } else if (HANDLERS.includes(name)) {
      element[name] = value;
    } else if (value === true || !isAbsent(value)) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** Makes `parent` hold `children`, reusing its nodes so that focus, selection and scrolling survive. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const existing = [...parent.childNodes];
  for (const node of existing.slice(wanted.length)) node.remove();
  wanted.forEach((node, index) => (existing[index] ? update(existing[index], node) : parent.append(node)));
}

function update(old, fresh) {
  // A click must not land on something else than what the user aimed at, so keys tell look-alikes apart.
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the security policy forbids the attribute
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  show(old, [...fresh.childNodes]);
}

const isAbsent = (value) => value === false || value === null || value === undefined;
const present = (children) => children.flat(Infinity).filter((child) => !isAbsent(child) && child !== "");
