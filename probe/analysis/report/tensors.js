// The list of the chosen track's tensors, and the history of the chosen and the pinned ones in each track that is drawn.
const MOST_LISTED = 2000;
const MOST_HISTORIES = 24;

function chosenLabel() {
  const tensors = contentOf("grid", chosenPlace())?.tensors ?? [];
  return (tensors.find(({ label }) => label === view.tensor) ?? tensors.find(({ kind }) => kind === "matrix") ?? tensors[0])?.label;
}

/** Returns the pairs of a track and a tensor whose histories share the charts, with the chosen pair first. */
function wantedHistories() {
  const others = drawnPlaces().filter((place) => hasTensors(place) && data.tracks[place].optimizer === track().optimizer);
  const labels = chosenLabel() === undefined ? [] : [...new Set([chosenLabel(), ...view.pin])];
  return [...new Set([chosenPlace(), ...others])].flatMap((place) => labels.map((label) => ({ place, label })));
}

function tensorList({ tensors, grid }, chosen) {
  const rows = [...tensors.keys()].filter((row) => matcher(view.search)(tensors[row].label));
  const isBad = (row) => [...grid.layers.values()].some((layer) => layer.get(row)?.values.includes(Infinity));
  const first = Math.max(rows.length > MOST_LISTED ? rows.findIndex((row) => tensors[row].label === chosen) - MOST_LISTED / 2 : 0, 0);
  const entries = rows.slice(first, first + MOST_LISTED).map((row) => {
    const { label, words } = tensors[row];
    return make("div", { key: label },
      make("input", { type: "checkbox", title: "Keep it on the charts", ariaLabel: `Keep ${label} on the charts`, checked: view.pin.includes(label), onchange: () => go({ pin: toggled(view.pin, label) }) }),
      make("button", { ariaPressed: label === chosen, onclick: () => go({ tensor: label }) }, make("span", { className: isBad(row) ? "bad" : "" }, label), make("small", {}, words)));
  });
  const count = `${whole(rows.length)} of ${whole(tensors.length)}${rows.length > MOST_LISTED ? `; ${whole(MOST_LISTED)} are listed` : ""}. Tick any to compare them.`;
  return make("div", { key: "list", className: "card list" },
    make("input", { id: "search", type: "search", placeholder: "Search, such as mlp weight", ariaLabel: "Search tensors", value: view.search, oninput: ({ target }) => go({ search: target.value }, true) }),
    make("p", { id: "matches", className: "hint" }, count), make("div", { id: "list" }, entries));
}

/** Scrolls the list to the chosen tensor when another one is chosen. */
function revealChosenTensor() {
  const [list, chosen] = [$("#list"), $("#list [aria-pressed=true]")];
  if (!chosen || list.revealed === chosen) return;
  list.revealed = chosen;
  const offset = chosen.getBoundingClientRect().top - list.getBoundingClientRect().top;
  if (offset < 0 || offset > list.clientHeight - 20) list.scrollTop += offset - 150;
}

function historyCharts(sources) {
  const keys = Object.keys(MEASURES).filter((key) => sources.some(({ grid, row }) => grid.layers.get(key)?.has(row)));
  return keys.map((key) => {
    const series = sources.filter(({ grid, row }) => grid.layers.get(key)?.has(row)).map(({ grid, row, name, colour }) => {
      const { values, steps } = grid.layers.get(key).get(row);
      const known = [...values.keys()].filter((at) => !Number.isNaN(values[at]));
      return { x: known.map((at) => steps[at]), y: known.map((at) => values[at]), notes: known.map((at) => mergedNote(grid, at)), name, colour };
    });
    return lineChart(`tensor.${key}`, titleOf(key), track(), series, { inputs: sources.map(({ label, stamp }) => [label, stamp]) });
  });
}

function distributionCharts({ label, row, stamp, distributions: { tensors, steps, of, left_out: leftOut } }) {
  const own = tensors.filter((tensor) => tensor.label === label);
  const charts = own.map((counts) => chartCard(`distribution.${counts.scope}`, `Distribution of ${counts.scope}`, "", canvas((plot) => drawDistribution(plot, counts), [label, stamp, view.big])));
  const shown = `Each column is one step${steps < of ? `, and these are ${whole(steps)} of ${whole(of)}` : ""}. A stronger colour is more. The top row is NaN and Inf.`;
  const words = own.length ? shown : !isServed && leftOut.includes(row) && "Its distributions are left out of this file. trainprobe report --serve has them.";
  return [make("div", { id: "histograms", className: "charts wide" }, charts), make("p", { id: "sampled", className: "hint" }, words)];
}

function tensorsSection() {
  const content = contentOf("grid", chosenPlace());
  if (!content?.grid) return missingTensors();
  if (!content.tensors.length || !(isServed || content.grid.layers.size || content.distributions.tensors.length)) return null;
  const [chosen, wanted, drawn] = [chosenLabel(), wantedHistories(), drawnPlaces()];
  const [hasTracks, hasPins] = ["place", "label"].map((key) => new Set(wanted.map((pair) => pair[key])).size > 1);
  const sources = wanted.slice(0, MOST_HISTORIES).map(({ place, label }, at) => {
    const own = contentOf("tensor", place, label);
    const name = [hasPins && label, hasTracks && lineName(place)].filter(Boolean).join(", ");
    return { ...own, label, name, row: own?.tensors?.findIndex((tensor) => tensor.label === label), colour: hasPins ? colourAt(at) : colourOf(place, drawn) };
  }).filter(({ row }) => row >= 0);
  const isLoaded = Boolean(contentOf("tensor", chosenPlace(), chosen)?.grid);
  const [first, last] = stepsInSight(track());
  const isMerged = sources.some(({ grid }) => grid.firsts.some((from, at) => from !== grid.lasts[at] && from <= last && grid.lasts[at] >= first));
  const notes = [
    wanted.length > MOST_HISTORIES && `These are the first ${MOST_HISTORIES} of ${whole(wanted.length)} lines.`,
    drawn.some((place) => !hasTensors(place)) && "The tensors of some runs or ranks are left out of this file.",
    isMerged && `Away from findings, a point is the largest of a stretch of steps, and stands at its own step. ${isServed ? "Zoom in for every step." : "trainprobe report --serve has every step."}`,
    content.tensors.find(({ label }) => label === chosen).kind === "module" && "A step has the largest value of the module's calls and results.",
  ];
  const charts = isLoaded && [
    sources.length > 1 && legend(sources), make("div", { id: "history", className: "charts" }, historyCharts(sources)),
    make("p", { id: "merged", className: "hint" }, notes.filter(Boolean).join(" ")), ...distributionCharts(sources[0]),
  ];
  return [make("div", { key: "split", className: "split" }, tensorList(content, chosen), make("div", { key: "charts" }, make("h3", { id: "chosen" }, chosen), charts || missingTensors()))];
}
