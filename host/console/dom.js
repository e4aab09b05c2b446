// Describes elements, and changes the page to match with as few changes as it can. A string only ever becomes text.

/** @typedef {Record<string, string | number | false | undefined | (() => void)>} Attributes */
/** @typedef {{tag: string, attributes: Attributes, children: (Shape | string)[]}} Shape */
/** @typedef {Shape | string | false | null | undefined} Child */

const SVG_TAGS = new Set(["svg", "path", "rect"]);
// Control characters, and those that would reorder the text around them.
const DECEPTIVE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;

/** @type {WeakMap<Node, Shape>} */
const shapes = new WeakMap();

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Two attributes are special: `key` tells siblings apart from one update to the next, and `onclick` is a function.
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {Shape}
 */
export function h(tag, attributes = {}, ...children) {
  return { tag, attributes, children: children.flatMap((child) => child || []) };
}

/** Text that a client chose, whose direction must not affect its neighbours. @param {string} text */
export const foreign = (text) => h("bdi", {}, text);

/** The same on one line, cut short if need be. @param {string} text */
export const name = (text) => h("bdi", { class: "name", title: text }, text);

/** @param {string} text @param {string} tone */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

/** @param {string} text */
export const empty = (text) => h("p", { class: "empty" }, text);

/**
 * Gives the element with this id these children. While the reader has text selected in it, it is left as it is.
 * @param {string} id
 * @param {Child[]} children
 */
export function render(id, ...children) {
  const region = byId(id, HTMLElement);
  const selection = getSelection();
  const isHeld = selection?.isCollapsed === false && selection.containsNode(region, true) && region.hasChildNodes();
  region.classList.toggle("held", isHeld);
  if (!isHeld) patchChildren(region, h("", {}, ...children).children);
}

/** @param {string} text */
function visible(text) {
  return text.replace(DECEPTIVE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** @param {Shape | string | undefined} shape */
function identity(shape) {
  return typeof shape === "object" ? `${shape.tag} ${shape.attributes.key ?? ""}` : "text";
}

/** @param {Shape | string} shape */
function create(shape) {
  if (typeof shape === "string") return document.createTextNode("");
  if (SVG_TAGS.has(shape.tag)) return document.createElementNS("http://www.w3.org/2000/svg", shape.tag);
  return document.createElement(shape.tag);
}

/** @param {Element} parent @param {(Shape | string)[]} children */
function patchChildren(parent, children) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of parent.childNodes) {
    const key = identity(shapes.get(node));
    unused.set(key, [...(unused.get(key) ?? []), node]);
  }
  const nodes = children.map((child) => patch(unused.get(identity(child))?.shift() ?? create(child), child));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {ChildNode} node @param {Shape | string} shape */
function patch(node, shape) {
  if (typeof shape === "string") {
    if (node.nodeValue !== visible(shape)) node.nodeValue = visible(shape);
  } else if (node instanceof HTMLElement || node instanceof SVGElement) {
    const before = shapes.get(node)?.attributes ?? {};
    for (const attribute of Object.keys({ ...before, ...shape.attributes })) {
      const value = shape.attributes[attribute];
      if (attribute === "key" || value === before[attribute]) continue;
      if (typeof value === "function") node.onclick = value;
      else if (value === undefined || value === false) node.removeAttribute(attribute);
      else node.setAttribute(attribute, visible(String(value)));
    }
    shapes.set(node, shape);
    patchChildren(node, shape.children);
  }
  return node;
}
