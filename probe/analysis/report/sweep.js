// Several runs: which is healthiest, what differs between them, and how their layers scale.
const SCALED = { update_ratio: "Update ratio", output_rms: "Output RMS" };
const FLAT = 0.2; // the largest exponent that counts as no change

function runsSection() {
  if (!data.sweep) return null;
  const { columns, rows, order, differences } = data.sweep;
  const drawn = drawnPlaces();
  const nameCell = (run, name) => {
    const own = [...data.tracks.keys()].filter((place) => data.tracks[place].run === run && hasCurves(place));
    const latest = own.find((place) => data.tracks[place].attempt === Math.max(...own.map((other) => data.tracks[other].attempt)));
    const shown = drawn.findLast((place) => own.includes(place));
    return make("span", {}, swatch(shown === undefined ? "transparent" : colourOf(shown)), latest === undefined ? name : link({ ...choosing(latest), step: "", section: "layers" }, name));
  };
  const cell = (name) => rows[0][columns.lastIndexOf(name)];
  const health = cell("first finding") ? `Every run has a finding; its own is ${cell("first finding")}` : "It has no warning or error";
  return [
    make("p", { className: "card words" }, make("b", {}, rows[0][0]), ` is the healthiest. ${health}${cell("last loss") && `, and its last loss is ${cell("last loss")}`}.`),
    table(columns, rows.map(([name, ...cells], at) => [nameCell(order[at], name), ...cells])),
    hint("Runs are in order of health: no error, then no warning, then the lowest last loss."),
    data.runs.length > 2 && table(["what differs", "values"], differences),
  ];
}

function drawScaling(plot, sizes, layers) {
  const traces = layers.map(({ name, values }, at) => ({
    x: sizes, y: values, mode: "lines+markers", connectgaps: true, line: { color: colourAt(at), width: 1.5 }, marker: { size: 5 },
    hovertemplate: `${plain(name)}<br>%{x}: %{y:.4~g}<extra></extra>`,
  }));
  const room = Math.max(Math.floor(plot.clientWidth / 70), 2);
  const xaxis = { ...valueAxis(sizes, true, room), ...(sizes.length <= room && ticksOf(sizes, false)), fixedrange: true };
  const values = layers.flatMap((layer) => layer.values).filter(Boolean);
  draw(plot, null, traces, { xaxis, yaxis: valueAxis(values, true, Math.floor(plot.clientHeight / 34)) });
}

function scalingWords(title, tag, layers) {
  const known = layers.filter(({ exponent }) => exponent !== null).sort((a, b) => Math.abs(b.exponent) - Math.abs(a.exponent));
  const moving = known.filter(({ exponent }) => Math.abs(exponent) > FLAT);
  if (!moving.length) return known.length > 0 && make("li", {}, `${title} stays level with ${tag} in all ${counted(known.length, "layer")}.`);
  return make("li", {}, `${title} changes with ${tag} in ${whole(moving.length)} of ${counted(known.length, "layer")}, and most in `,
    make("code", {}, moving[0].name), `, where twice the ${tag} gives ${figure(2 ** moving[0].exponent, 2)} times the value.`);
}

function scalingSection() {
  const scalings = data.sweep?.scalings ?? [];
  if (!scalings.length) return null;
  const { tag, sizes, layers, more } = scalings.find((scaling) => scaling.tag === view.scaling) ?? scalings[0];
  const measures = [...Map.groupBy(layers, ({ measure }) => measure)];
  const charts = measures.map(([measure, own]) => chartCard(`scaling.${measure}`, `${SCALED[measure]} by ${tag}`, "", canvas((plot) => drawScaling(plot, sizes, own), [tag, view.big])));
  const rows = measures.flatMap(([measure, own]) => own.map(({ name, exponent, values }, at) => [
    make("span", {}, swatch(colourAt(at)), name), SCALED[measure], exponent?.toFixed(2) ?? "", ...values.map((value) => (value === null ? "" : figure(value, 3))),
  ]));
  return [
    scalings.length > 1 && tabs(scalings.map((scaling) => [scaling.tag, scaling.tag]), tag, (scaling) => go({ scaling })),
    make("ul", { className: "card words" }, measures.map(([measure, own]) => scalingWords(SCALED[measure], tag, own))),
    make("div", { key: "charts", className: "charts wide" }, charts),
    table(["layer", "measure", "exponent", ...sizes.map((size) => `${tag} ${figure(size)}`)], rows),
    hint(`A value goes as ${tag} to the power of its exponent. It is the median of the last 10 steps that the runs share.`
      + `${measures.length > 1 ? "" : " The monitor activation adds each module's output."}${more ? ` ${whole(more)} more layers are in trainprobe runs --scaling.` : ""}`),
  ];
}
