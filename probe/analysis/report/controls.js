// The title, and the controls that hold for the whole page.
const SMOOTHINGS = [0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997];
const MOST_OFFERED = 300;
let lineSearch = "";
let isSpanEdited = false; // whether steps have been typed, and not yet zoomed to

function choice(id, label, options, chosen, choose) {
  const items = options.map(([value, text]) => make("option", { key: value, value, selected: value === chosen }, text));
  return make("label", { key: id }, label, make("select", { id, onchange: ({ target }) => choose(target.value) }, items));
}

/** Makes the list in which the reader ticks the runs, attempts and ranks that share the charts. */
function linePicker(offered) {
  const drawn = drawnPlaces();
  const idsOf = (places) => places.map((place) => idOf(data.tracks[place]));
  const matching = offered.filter((place) => matcher(lineSearch)(nameOf(data.tracks[place])));
  const entries = matching.slice(0, MOST_OFFERED).map((place) => make("label", { key: place },
    make("input", { type: "checkbox", checked: drawn.includes(place), onchange: () => go({ line: ["-", ...idsOf(toggled(drawn, place))] }) }),
    swatch(drawn.includes(place) ? colourOf(place, drawn) : "transparent"), nameOf(data.tracks[place])));
  const oninput = ({ target }) => { lineSearch = target.value; show(); };
  const button = (text, line) => make("button", { onclick: () => go({ line }) }, text);
  return make("details", { id: "lines" }, make("summary", {}, `Lines: ${whole(drawn.length)} of ${whole(offered.length)}`),
    make("div", { className: "card menu" },
      make("p", {}, make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the lines", oninput }),
        button("All", idsOf(matching.slice(0, MOST_OFFERED))), button("None", ["-"]), button("Default", [])),
      entries, hint(matching.length > MOST_OFFERED && `Filter for the other ${whole(matching.length - MOST_OFFERED)}.`)));
}

function spanForm() {
  const [first, last] = stepsInSight(track());
  const oninput = () => { isSpanEdited = true; };
  isSpanEdited &&= Boolean(document.activeElement?.matches("#span *"));
  const field = (name, value) => make("input", { name, type: "number", ariaLabel: `The ${name} step`, oninput, value: isSpanEdited ? $("#span")[name].value : String(value) });
  const onsubmit = (event) => {
    event.preventDefault();
    isSpanEdited = false;
    const span = ["first", "last"].map((name) => Math.round(event.target[name].valueAsNumber));
    go({ span: spansWith(track(), span.some(Number.isNaN) ? null : span) });
  };
  return make("form", { id: "span", onsubmit }, "Steps", field("first", first), "to", field("last", last), make("button", {}, "Zoom"),
    make("button", { type: "button", disabled: !spanOf(track()), onclick: () => go({ span: spansWith(track(), null) }) }, "All"));
}

function controls() {
  const offered = [...data.tracks.keys()].filter(hasCurves);
  const chooseTrack = (id) => go({ ...choosing(placeOf(id)), step: data.tracks[placeOf(id)].optimizer === track().optimizer ? view.step : "" });
  const level = Math.max(SMOOTHINGS.findLastIndex((weight) => weight <= smoothing()), 0);
  const oninput = ({ target }) => go({ smooth: String(SMOOTHINGS[target.value]) }, true);
  return [
    offered.length > 1 && linePicker(offered),
    offered.length > 1 && choice("track", "Layers of", offered.map((place) => [idOf(data.tracks[place]), nameOf(data.tracks[place])]), idOf(track()), chooseTrack),
    spanForm(),
    make("label", { key: "smooth" }, "Smoothing", make("input", { id: "smooth", type: "range", min: "0", max: String(SMOOTHINGS.length - 1), value: String(level), oninput }), make("output", {}, String(smoothing()))),
    choice("scale", "Scale", [["", "auto"], ["linear", "linear"], ["log", "log"]], view.scale, (scale) => go({ scale, log: [], linear: [] })),
  ];
}

function navigation() {
  const isDark = document.documentElement.dataset.theme === "dark";
  return [
    $$("section:not([hidden])").map(({ id }) => link({ section: id }, SECTIONS[id].title)),
    make("span", { key: "end", className: "end" },
      markedStep() !== null && make("button", { id: "marked", title: "The dotted line marks this step. Click to remove it.", onclick: () => go({ step: "" }) }, `step ${whole(markedStep())} ×`),
      make("button", { id: "theme", onclick: () => go({ theme: isDark ? "light" : "dark" }) }, isDark ? "Light" : "Dark")),
  ];
}

function facts() {
  if (data.runs.length > 2) {
    const states = [...Map.groupBy(data.runs, ({ state }) => state)].map(([state, runs]) => `${whole(runs.length)} ${state}`);
    return [counted(data.runs.length, "run"), ...states].join(" · ");
  }
  return data.runs.map((run, index) => {
    const count = (key) => counted(new Set(data.tracks.filter((owner) => owner.run === index).map((owner) => owner[key])).size, key);
    const words = [counted(run.steps, "step"), counted(run.tensors, "tensor"), count("rank"), count("attempt"), run.state, ...run.tags.slice(0, 8)];
    return make("div", {}, `${data.runs.length > 1 ? `${run.name}: ` : ""}${words.join(" · ")}`);
  });
}
