// Making elements. Text from a run reaches the page only as text nodes, and Plotly, which reads markup, only through `plain`.
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");
const whole = (number) => number.toLocaleString("en");
const counted = (number, noun, plural = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : plural}`;

function assign(element, properties) {
  element.given = properties;
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else if (element[name] !== value) element[name] = value;
  }
  return element;
}

/** Makes an element. `key` among its properties tells it from its siblings, and `isOwned` keeps `fill` out of it. */
function make(tag, properties, ...children) {
  const element = assign(document.createElement(tag), properties);
  children.flat().filter(Boolean).forEach((child) => element.append(child));
  return element;
}

const identityOf = ({ nodeName, given = {} }) => JSON.stringify([nodeName, given.key, given.id, Object.keys(given)]);

/** Gives `parent` those children, and reuses the nodes that it has, so that focus, scrolling, open lists and charts stay. */
function fill(parent, ...children) {
  const unused = Map.groupBy(parent.childNodes, identityOf);
  const nodes = children.flat().filter(Boolean).map((child) => (typeof child === "string" ? new Text(child) : child)).map((fresh) => {
    const old = unused.get(identityOf(fresh))?.shift();
    if (!old) return fresh;
    if (old instanceof Text) return old.data === fresh.data ? old : Object.assign(old, { data: fresh.data });
    if (!fresh.isOwned) fill(old, [...fresh.childNodes]);
    const { className, ...others } = fresh.given;
    return fresh.isOwned ? Object.assign(assign(old, others), { given: fresh.given }) : assign(old, fresh.given);
  });
  for (const node of [...unused.values()].flat()) {
    node.querySelectorAll?.(".js-plotly-plot").forEach((plot) => plot.drawn.then(() => Plotly.purge(plot)));
    node.remove();
  }
  nodes.forEach((node, at) => node === parent.childNodes[at] || parent.insertBefore(node, parent.childNodes[at] ?? null));
}

const hint = (text) => (text ? make("p", { className: "hint" }, text) : "");
const verdict = (kind, ...children) => make("div", { className: `card finding ${kind}` }, ...children);

function folded(key, title, sentences) {
  const items = sentences.map((text) => make("li", {}, text));
  return items.length ? make("details", { key }, make("summary", {}, title), make("ul", {}, items)) : "";
}

function table(headers, rows) {
  const lines = rows.map((cells) => make("tr", {}, cells.map((cell, at) => make("td", { "data-column": headers[at] }, cell))));
  const head = make("tr", { className: "head" }, headers.map((header) => make("th", {}, header)));
  return rows.length ? make("div", { key: headers[0], className: "card scrolls" }, make("table", {}, head, lines)) : "";
}

/** Makes a row of buttons, of which one is pressed. `choices` are pairs of a key and its title. */
function tabs(choices, chosen, choose, ...more) {
  const buttons = choices.map(([key, title]) => make("button", { key, ariaPressed: key === chosen, onclick: () => choose(key) }, title));
  return make("div", { key: "tabs", className: "tabs" }, buttons, ...more);
}

const swatch = (colour) => make("i", { className: "swatch", style: `background: ${colour}` });
const legend = (entries) => make("div", { key: "legend", className: "legend" }, entries.map(({ colour, name }) => make("span", {}, swatch(colour), name)));
const searchable = (text) => text.normalize("NFKC").toLowerCase();
const matcher = (search) => (text) => searchable(search).split(/[\s*]+/).every((word) => searchable(text).includes(word));
/** Makes a name that breaks after its dots where a line is too short for it. */
const breakable = (name) => make("span", {}, name.split(/(?<=\.)/).flatMap((part) => [part, make("wbr", {})]));
