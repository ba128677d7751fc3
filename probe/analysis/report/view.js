// What the reader has chosen. All of it is in the address, so that reload, Back and a link give the same view.
const MOST_DEFAULT_LINES = 30;
const DEFAULTS = {
  section: "", track: "", step: "", tensor: "", search: "", layer: "", relative: "", all: "", ranks: "", scaling: "", smooth: "0", scale: "", theme: "", big: "",
  line: [], pin: [], fold: [], span: [], log: [], linear: [], // `line` has the tracks that are drawn, and `pin` the tensors beside the chosen one
};
let start = {}; // what differs from DEFAULTS when the address says nothing
let view;

const idOf = ({ run, attempt, rank, optimizer }) => [run, attempt, rank, optimizer].join(".");
const placeOf = (id) => data.tracks.findIndex((owner) => idOf(owner) === id);
const chosenPlace = () => [placeOf(view.track), placeOf(start.track), 0].find((place) => place >= 0 && hasCurves(place)) ?? 0;
const track = () => data.tracks[chosenPlace()];
const markedStep = () => (view.step === "" || !Number.isFinite(Number(view.step)) ? null : Number(view.step));
const smoothing = () => Math.min(Math.max(Number(view.smooth) || 0, 0), 0.999);
const toggled = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const base = given.has("track") ? DEFAULTS : { ...DEFAULTS, ...start };
  view = Object.fromEntries(Object.entries(base).map(([key, value]) => [key, !given.has(key) ? value : Array.isArray(value) ? given.getAll(key) : given.get(key)]));
}

function addressOf(changes) {
  const entries = Object.entries({ ...view, ...changes }).filter(([key, value]) => value !== DEFAULTS[key]);
  return `#${new URLSearchParams(entries.flatMap(([key, value]) => [value].flat().map((item) => [key, item])))}`;
}

/** Changes the view. A `minor` change, such as a typed letter, is no step for the Back button. */
async function go(changes, minor = false) {
  const address = addressOf(changes);
  if (address !== location.hash) history[minor ? "replaceState" : "pushState"](null, "", address);
  readAddress();
  await show();
  if (changes.section) scrollToSection();
}

function scrollToSection() {
  const sections = $$("section:not([hidden])");
  const section = sections.find(({ id }) => id === view.section) ?? $("#training");
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

/** Makes a link to another view, which can also be copied or opened in a new tab. */
function link(changes, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return make("a", { href: addressOf(changes), onclick }, ...children);
}

/** Returns the first and last step that the charts of a track's optimizer are zoomed to, if they are. */
function spanOf(owner) {
  const parts = view.span.map((text) => text.match(/^(-?\d{1,15})_(-?\d{1,15})_(.*)$/s)).find((match) => match?.[3] === owner.optimizer);
  return parts && [Number(parts[1]), Number(parts[2])].sort((a, b) => a - b);
}

function spansWith(owner, span) {
  const others = view.span.filter((text) => text.split("_").slice(2).join("_") !== owner.optimizer);
  return span ? [...others, `${span[0]}_${span[1]}_${owner.optimizer}`] : others;
}

/** Returns the tracks that share the charts. By default they are the chosen rank, or else the lowest, of each run and attempt. */
function drawnPlaces() {
  if (view.line.length) return view.line.map(placeOf).filter((place) => place >= 0 && hasCurves(place)).sort((a, b) => a - b);
  const [chosen, drawn] = [track(), new Map()];
  const troubled = new Set(data.findings.filter(({ severity }) => severity !== "info").map((finding) => data.tracks[finding.track].run));
  const runs = new Set([chosen.run, ...(data.sweep?.order ?? []).slice(0, MOST_DEFAULT_LINES), ...[...troubled].slice(0, 10)]);
  data.tracks.forEach((owner, place) => {
    const key = idOf({ ...owner, rank: 0 });
    const isLower = !drawn.has(key) || (data.tracks[drawn.get(key)].rank !== chosen.rank && owner.rank < data.tracks[drawn.get(key)].rank);
    if (hasCurves(place) && runs.has(owner.run) && (isLower || owner.rank === chosen.rank)) drawn.set(key, place);
  });
  const hasParted = data.findings.some((finding) => finding.track === chosenPlace() && finding.rule === "replica_divergence");
  const replica = data.tracks.findIndex((owner, place) => owner !== chosen && hasCurves(place) && idOf({ ...owner, rank: chosen.rank }) === idOf(chosen));
  return [...drawn.values(), ...(hasParted && replica >= 0 ? [replica] : [])].sort((a, b) => a - b);
}

/** Returns the changes that choose a track, and make sure that it is drawn. */
function choosing(place) {
  const id = idOf(data.tracks[place]);
  return { track: id, fold: [], line: view.line.length && !view.line.includes(id) ? [...view.line, id] : view.line };
}

/** Returns the steps in sight in the charts of a track's optimizer. All those charts have the same. */
function stepsInSight(owner) {
  const alike = [owner, ...drawnPlaces().map((place) => data.tracks[place])].filter((other) => other.optimizer === owner.optimizer);
  const marked = owner.optimizer === track().optimizer && markedStep() === owner.last + 1 ? [markedStep()] : []; // a step that never ended
  return spanOf(owner) ?? [Math.min(...alike.map(({ first }) => first)), Math.max(...alike.map(({ last }) => last), ...marked)];
}
