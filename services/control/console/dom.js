// Describes elements, and brings the page in line with a description. Text only ever becomes a text node.

const SVG = new Set(["svg", "g", "path", "rect", "text", "circle", "marker", "defs"]);
const drawn = new WeakMap();

const flat = (children) => [children].flat(Infinity).filter((child) => child || child === 0);

/** `h("a.button", {href}, "text")`. The properties may be left out, and empty children are. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = children[0]?.constructor === Object && !children[0].tag ? children.shift() : {};
  return { tag, props: { ...props, class: flat([classes, props.class]).join(" ") || null }, children: flat(children) };
}

function set(element, name, value) {
  if (name.startsWith("on")) element[name] = value;
  else if (name === "style") for (const property in value) element.style.setProperty(property, value[property]);
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
  // What was typed or chosen would hide the new value.
  if (name === "value" && element.localName === "input") element.value = value ?? "";
  if (name === "selected") element.selected = Boolean(value);
}

function update(node, wanted, parent) {
  if (wanted instanceof Node) return wanted;
  if (!wanted.tag) {
    if (!(node instanceof Text)) return new Text(wanted);
    if (node.data !== String(wanted)) node.data = wanted;
    return node;
  }
  const { tag, props, children } = wanted;
  if (node?.localName !== tag || !drawn.has(node) || drawn.get(node).key !== props.key) {
    const isSvg = SVG.has(tag) || parent instanceof SVGElement;
    node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  }
  const old = drawn.get(node) ?? {};
  for (const name in { ...old, ...props }) if (name !== "key" && old[name] !== props[name]) set(node, name, props[name]);
  drawn.set(node, props);
  draw(node, children);
  return node;
}

/** Elements that stay keep their focus, selection and scroll. One whose `key` differs is made anew. */
export function draw(parent, children) {
  const all = flat(children);
  const old = [...parent.childNodes];
  const keyed = new Map(old.map((node) => [drawn.get(node)?.key, node]));
  const plain = old.filter((node) => node instanceof Text || (drawn.has(node) && drawn.get(node).key === undefined));
  const take = (key) => {
    const node = key === undefined ? plain.shift() : keyed.get(key);
    keyed.delete(key);
    return node;
  };
  const nodes = all.map((child) => (child instanceof Node ? child : update(take(child.props?.key), child, parent)));
  const kept = new Set(nodes);
  for (const node of old) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Asks for the page's data to be read again. */
export const reload = () => dispatchEvent(new Event("reload"));

/** Asks for the page to be drawn again from the data that it has. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Hands a file to the browser's downloads. */
export function save(blob, name) {
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  anchor.click();
  URL.revokeObjectURL(anchor.href);
}
