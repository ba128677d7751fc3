// Charts of lines, drawn with Plotly. All charts of one optimizer's steps zoom together, and share a cursor.
const MARGIN = { l: 14, r: 14, t: 8, b: 26 };
const MOST_READ_OUT = 3;

/** Makes the place of a chart. `paint` draws into it, and is called again only when `inputs`, the data or its size have changed. */
function canvas(paint, inputs, className = "plot") {
  const cursor = make("div", { key: "cursor", className: "cursor", isOwned: true });
  return make("div", { key: "frame", className: "frame" }, make("div", { key: "plot", className, isOwned: true, paint, inputs }), cursor);
}

function paintAll() {
  const shared = [data.version, document.documentElement.dataset.theme, view.span, view.step, view.track, view.line];
  const due = $$(".frame > :first-child").filter((plot) => plot.offsetParent).map((plot) => [plot, JSON.stringify([shared, plot.inputs, plot.clientWidth])]);
  for (const [plot, signature] of due.filter(([old, fresh]) => old.signature !== fresh)) {
    plot.signature = signature;
    plot.paint(plot);
  }
}

const upright = (step, colour, dash, text) => ({
  type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: colour, width: 1.5, dash },
  ...(text && { label: { text, textposition: "end", textangle: 0, xanchor: "right", yanchor: "top", font: { size: 10, color: colour } } }),
});

/** Draws traces. With an `owner`, the x axis has the steps of that track's optimizer. */
function draw(plot, owner, traces, { xaxis, yaxis, shapes = [], ...more }) {
  const axis = { gridcolor: themed("grid"), zeroline: false, tickangle: 0, ticklabelstandoff: 4, automargin: false };
  const margin = { ...MARGIN, l: MARGIN.l + 6.6 * Math.max(0, ...(yaxis.ticktext ?? []).map((text) => text.length)) };
  const width = plot.clientWidth - margin.l - margin.r;
  const steps = owner && stepAxis(stepsInSight(owner), width);
  const isMarked = markedStep() !== null && owner?.optimizer === track().optimizer;
  const layout = {
    width: plot.clientWidth, height: plot.clientHeight, margin, showlegend: false, hovermode: "closest",
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font: { family: "system-ui, sans-serif", size: 11, color: themed("soft") },
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("edge"), font: { color: themed("ink"), size: 11 }, align: "left" },
    shapes: [...shapes, ...(isMarked ? [upright(markedStep(), RED, "dot")] : [])],
    xaxis: { ...axis, ...steps, ...xaxis }, yaxis: { ...axis, fixedrange: true, ...yaxis }, ...more,
  };
  plot.steps = owner && { optimizer: owner.optimizer, left: margin.l, width, range: [...steps.range] };
  plot.drawn = Plotly.react(plot, traces, layout, { displayModeBar: false, doubleClick: "autosize", showTips: false });
  plot.removeAllListeners("plotly_relayout");
  plot.on("plotly_relayout", (change) => {
    const [from, to] = change["xaxis.range"] ?? [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (!owner || (from === undefined && !change["xaxis.autorange"])) return;
    plot.signature = null;
    setTimeout(go, 0, { span: spansWith(owner, from === undefined ? null : [Math.round(from), Math.round(to)]) }); // once Plotly has finished
  });
}

/** Marks the step under the pointer in each chart of the same optimizer, and writes its values beside the titles. */
function moveCursor(event) {
  const source = event.target.closest?.(".js-plotly-plot");
  const share = source?.steps && (event.clientX - source.getBoundingClientRect().left - source.steps.left) / source.steps.width;
  const step = share >= 0 && share <= 1 ? Math.round(source.steps.range[0] + share * (source.steps.range[1] - source.steps.range[0])) : null;
  for (const plot of $$(".js-plotly-plot").filter(({ steps }) => steps)) {
    const { optimizer, left, width, range } = plot.steps;
    const own = optimizer === source?.steps?.optimizer ? step : null;
    if (own === null && (plot.cursorStep ?? null) === null) continue;
    plot.cursorStep = own;
    plot.nextSibling.style = own === null ? "" : `display: block; left: ${left + (width * (own - range[0])) / (range[1] - range[0])}px`;
    readOut(plot);
  }
}

/** Writes each line's value at the cursor, or else its last in sight. Of many lines, a small chart has room only for their range. */
function readOut(plot) {
  if (!plot.series) return;
  const [card, hasCursor] = [plot.closest(".card"), (plot.cursorStep ?? null) !== null];
  const step = hasCursor ? plot.cursorStep : plot.steps.range[1];
  const known = plot.series.map((line) => ({ ...line, at: line.x.findLastIndex((x) => x <= step) })).filter(({ at, x }) => at >= 0 && (!hasCursor || step <= x.at(-1)));
  const isBig = card.classList.contains("big");
  const written = ({ y, means, at }) => figure(means?.[at] ?? y[at], 4) + (means && (isBig || known.length === 1) ? ` (raw ${figure(y[at], 4)})` : "");
  const values = known.map(({ y, means, at }) => means?.[at] ?? y[at]);
  const [finite, bad] = [values.filter(Number.isFinite), values.filter((value) => !Number.isFinite(value))];
  const range = [finite.length && extentOf(finite).map((value) => figure(value, 4)).join(" to "), bad.length && `${bad.length} NaN or Inf`].filter(Boolean).join(", ");
  const entries = isBig || known.length <= MOST_READ_OUT
    ? known.map((line) => make("span", {}, plot.series.length > 1 && swatch(line.colour), isBig && line.name && `${line.name}: `, written(line)))
    : [make("span", {}, range)];
  const place = hasCursor && known.length ? `step ${whole(known[0].x[known[0].at])}` : "last";
  card.querySelector(".readout").replaceChildren(...(known.length ? [make("span", {}, place), ...entries] : []));
}

function drawLines(plot, owner, series, inSight, isLog, more) {
  const weight = smoothing();
  const isDense = inSight.some((values) => values.length > 30);
  const prefix = (name) => name && `${plain(name).replace(/((?:&\w+;|%&#123;|.){40})/gu, "$1<br>")}<br>`;
  const lines = series.map(({ x, y, colour, name = "", width = 1.5, notes }) => ({
    x, y: y.map((value) => (Number.isFinite(value) ? value : null)), text: notes ?? "", opacity: weight ? 0.25 : 1,
    mode: isDense ? "lines" : "lines+markers", line: { color: colour, width }, marker: { size: 4, color: colour },
    hovertemplate: `${prefix(name)}step %{x:,d}: %{y:.7~g}${notes ? "%{text}" : ""}<extra></extra>`,
  }));
  plot.series = series.map((line) => ({ ...line, means: weight ? smoothed(line.y, weight) : null }));
  const means = weight ? plot.series.map(({ x, means: y, colour }) => ({ x, y, mode: "lines", line: { color: colour, width: 2 }, hoverinfo: "skip" })) : [];
  const marksOf = (isMarked, level, words, marker) => series.map(({ x, y, name = "", colour }) => ({
    x: x.filter((_, at) => isMarked(y[at])), yaxis: "y2", mode: "markers", marker: { size: 6, color: colour, ...marker },
    hovertemplate: `${prefix(name)}step %{x:,d}: ${words}<extra></extra>`,
  })).filter(({ x }) => x.length).map((trace) => ({ ...trace, y: trace.x.map(() => level) }));
  const belowAxis = marksOf((value) => isLog && value <= 0 && Number.isFinite(value), 0.03, "0 or less", { symbol: "triangle-down" });
  const nonfinite = marksOf((value) => !Number.isFinite(value), 0.97, "NaN or Inf", series.length > 1 ? { symbol: "x", size: 8 } : { symbol: "square", color: RED });
  draw(plot, owner, [...lines, ...means, ...belowAxis, ...nonfinite], {
    yaxis: { domain: [belowAxis.length ? 0.08 : 0, nonfinite.length ? 0.92 : 1], ...valueAxis(inSight.flat(), isLog, Math.floor(plot.clientHeight / 34)) },
    yaxis2: { range: [0, 1], visible: false, fixedrange: true, ...(belowAxis.length + nonfinite.length && { overlaying: "free", domain: [0, 1] }) },
    ...more,
  });
  readOut(plot);
}

/** Makes a chart's card, which can be enlarged. `key` names the chart in the address. */
function chartCard(key, title, tools, ...children) {
  const isBig = view.big === key;
  const enlarge = make("button", { key: "big", title: isBig ? "Shrink" : "Enlarge", ariaLabel: "Enlarge", ariaPressed: isBig, onclick: () => go({ big: isBig ? "" : key }) }, isBig ? "shrink" : "enlarge");
  return make("div", { key, className: `card chart${isBig ? " big" : ""}` }, make("div", { className: "bar" }, make("h3", {}, title), tools, enlarge), ...children);
}

/** Makes a chart of lines. Each has `x`, `y` and a `colour`, and may have a `name`, a `width`, and `notes` for its points. */
function lineChart(key, title, owner, series, { note, inputs, ...more } = {}) {
  const [first, last] = stepsInSight(owner);
  const inSight = series.map(({ x, y }) => y.filter((value, at) => Number.isFinite(value) && x[at] >= first && x[at] <= last));
  const isAsked = view.log.includes(key) || (!view.linear.includes(key) && (view.scale ? view.scale === "log" : wantsLog(inSight.flat())));
  const isLog = isAsked && inSight.some((values) => values.some((value) => value > 0));
  const without = (list) => list.filter((other) => other !== key);
  const onclick = () => go({ log: without(view.log), linear: without(view.linear), ...(isAsked ? { linear: [...view.linear, key] } : { log: [...view.log, key] }) });
  const stamps = [inputs, isLog, view.smooth, view.big === key, series.map(({ name, x }) => [name, x.length])];
  return chartCard(key, title, make("button", { key: "log", title: "Logarithmic scale", ariaPressed: isLog, onclick }, "log"),
    make("p", { key: "readout", className: "readout", isOwned: true }), canvas((plot) => drawLines(plot, owner, series, inSight, isLog, more), stamps), hint(note));
}
