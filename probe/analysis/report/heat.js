// Heat maps over steps: of layers, of ranks, and of one tensor's distribution.
const MOST_MARKS = 600;
const SPIKE = 30; // times a tensor's median
const mergedNote = ({ firsts, lasts }, at) => (firsts[at] === lasts[at] ? "" : `<br>the largest of steps ${whole(firsts[at])} to ${whole(lasts[at])}`);

/** Returns the edges of the columns, and the bucket that each shows. Where far more steps are missing than usual, one shows none. */
function columnsOf(firsts, lasts) {
  const gaps = firsts.slice(1).map((first, at) => first - lasts[at]);
  const usual = gaps.toSorted((a, b) => a - b)[gaps.length >> 1];
  const [edges, buckets] = [[firsts[0] - 0.5], [0]];
  gaps.forEach((gap, at) => {
    const isBlank = gap > 2.5 * usual;
    edges.push(...(isBlank ? [lasts[at] + usual / 2, firsts[at + 1] - usual / 2] : [lasts[at] + gap / 2]));
    buckets.push(...(isBlank ? [null, at + 1] : [at + 1]));
  });
  return { edges: [...edges, lasts.at(-1) + 0.5], buckets, spread: (cells) => buckets.map((at) => cells[at] ?? null) };
}

/** Returns how values become colours, and the legend that says so. Relative values are multiples of 1, which is neutral. */
function colourScale(values, isRelative, isShare) {
  const isLinear = isShare || values.some((value) => value < 0);
  const place = (value) => (!Number.isFinite(value) || (!value && !isLinear) ? null : isLinear ? value : Math.log10(value));
  const sorted = Float64Array.from(values.map(place).filter((value) => value !== null)).sort();
  const [low, high] = [0.01, 0.99].map((share) => sorted[Math.floor(share * sorted.length)] ?? 0);
  const reach = Math.log10([3, 10, 100].find((times) => Math.log10(times) >= Math.max(-low, high)) ?? 100);
  const [zmin, zmax] = isRelative ? [-reach, reach] : isShare ? [0, 1] : [low, Math.max(high, low + 0.01)];
  const colours = isRelative ? ["#2f6fd0", themed("neutral"), "#f08a12"] : isShare ? [themed("neutral"), "#f08a12", themed("ink")] : themed("ramp").split(" ");
  const times = Math.round(10 ** reach);
  const ends = isRelative ? [`${times} times less`, `${times} times more`] : [zmin, zmax].map((end) => figure(isLinear ? end : 10 ** end, 3));
  const ramp = make("span", {}, ends[0], make("i", { className: "ramp", style: `background: linear-gradient(90deg, ${colours})` }), ends[1]);
  return { place, isLinear, ramp, trace: { zmin, zmax, colorscale: colours.map((colour, at) => [at / (colours.length - 1), colour]) } };
}

/** Returns where a row turns NaN or Inf, or leaps far above its own median. Of a group's rows, the highest in each step counts. */
function spikesOf(layer, members, y, nameOfRow) {
  const spikes = new Map();
  for (const row of members) {
    const { values, steps } = layer.get(row);
    const sorted = Float64Array.from(values.filter((value) => value > 0 && value < Infinity)).sort();
    const usual = sorted[(sorted.length - 1) >> 1] ?? 1;
    values.forEach((value, at) => {
      const isNew = at === 0 ? value === Infinity || steps[0] > track().first + 10 : value === Infinity ? values[at - 1] !== Infinity : value > 3 * values[at - 1];
      const [key, height] = [value === Infinity ? `bad ${at}` : steps[at], value / usual];
      if (isNew && height > SPIKE && !(spikes.get(key)?.height >= height)) spikes.set(key, { y, row, step: steps[at], value, height, name: nameOfRow(row) });
    });
  }
  return [...spikes.values()];
}

/** Returns the row that stands for a group in each bucket: one with NaN or Inf, or else the one that `pick` chooses of the sorted `typical` rows. */
function representatives(layer, members, typical, pick) {
  const valuesOf = new Map(members.map((row) => [row, layer.get(row).values]));
  return valuesOf.get(members[0]).map((_, at) => {
    const known = typical.filter((row) => !Number.isNaN(valuesOf.get(row)[at])).sort((a, b) => valuesOf.get(a)[at] - valuesOf.get(b)[at]);
    return members.find((row) => valuesOf.get(row)[at] === Infinity) ?? pick(known, valuesOf.get(known[0])?.[at]) ?? members[0];
  });
}

/**
 * Makes a heat map. Each group has a `label` element, its `members`, the `rows` that stand for it, and may have a `remark`.
 * Spikes and NaN get marks, which no cell is too small for. The labels are text beside the plot, so none is cut.
 * With a `baseline` for each bucket, colours show multiples of it. Where 0 `isAlarming`, it has the strongest colour.
 */
function heatMap({ grid, layer, groups, nameOfRow, onCell, inputs, baseline, isShare, isAlarming }) {
  const cellsOf = (cell) => groups.map(({ rows }) => rows.map((row, at) => cell(layer.get(row).values[at], at, row)));
  const shown = cellsOf((value, at) => (baseline && value ? value / (baseline[at] || value) : value));
  const { place, isLinear, ramp, trace } = colourScale(shown.flat(), Boolean(baseline), isShare);
  const allSpikes = groups.flatMap(({ members }, y) => spikesOf(layer, members, y, nameOfRow)).sort((a, b) => b.height - a.height || a.step - b.step);
  const spikes = allSpikes.slice(0, MOST_MARKS);
  const zeroColour = themed(isAlarming ? "ink" : "edge");
  const paint = (plot) => {
    const sides = [...plot.closest(".map").querySelectorAll(".labels > *, .remarks > *")];
    sides.forEach((element) => { element.style.height = ""; });
    const height = Math.ceil(Math.max(groups.length > 64 ? 16 : 20, 90 / groups.length, ...sides.map((element) => element.offsetHeight)));
    sides.forEach((element) => { element.style.height = `${height}px`; });
    plot.style.height = `${height * groups.length + MARGIN.t + MARGIN.b}px`;
    const perLine = Math.max(Math.floor(plot.clientWidth / 14), 12);
    const wrapped = (name) => plain(name).replace(new RegExp(`((?:&\\w+;|%&#123;|.){${perLine}})`, "gu"), "$1<br>");
    const names = new Map(groups.flatMap(({ members }) => members.map((row) => [row, wrapped(nameOfRow(row))])));
    const words = (row, step, value) => `${names.get(row)}<br>step ${step}: ${Number.isFinite(value) ? Number(value.toPrecision(7)) : "NaN or Inf"}`;
    const { edges, buckets, spread } = columnsOf(grid.firsts, grid.lasts);
    const notes = grid.firsts.map((_, at) => mergedNote(grid, at));
    const text = cellsOf((value, at, row) => words(row, layer.get(row).steps[at], value) + notes[at]).map(spread);
    const cells = { type: "heatmap", x: edges, text, hoverongaps: false, hoverinfo: "text", showscale: false, ygap: groups.length > 64 ? 0 : 1 };
    const special = cellsOf((value) => (value === Infinity ? 1 : value === 0 && !isLinear ? 0 : null)).map(spread);
    draw(plot, track(), [
      { ...cells, ...trace, z: shown.map((values) => spread(values.map(place))) },
      { ...cells, z: special, zmin: 0, zmax: 1, colorscale: [[0, zeroColour], [1, RED]] },
      {
        x: spikes.map(({ step }) => step), y: spikes.map(({ y }) => y), mode: "markers", hoverinfo: "text", text: spikes.map(({ row, step, value }) => words(row, step, value)),
        marker: { symbol: "diamond", size: 9, color: spikes.map(({ value }) => (value === Infinity ? RED : "#ffd43b")), line: { color: "#1c2430", width: 1 } },
      },
    ], { xaxis: { showgrid: false }, yaxis: { range: [groups.length - 0.5, -0.5], visible: false } });
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", ({ points: [point] }) => {
      if (point.curveNumber === 2) return onCell(spikes[point.pointIndex].row, spikes[point.pointIndex].step);
      const [y, column] = point.pointIndex;
      const row = groups[y].rows[buckets[column]];
      return onCell(row, layer.get(row).steps[buckets[column]]);
    });
  };
  const block = (colour, words) => make("span", {}, make("i", { className: "block", style: `background: ${colour}` }), words);
  const diamonds = `a leap to ${SPIKE} times the usual, or the start of NaN${allSpikes.length > MOST_MARKS ? ` (the ${MOST_MARKS} highest of ${whole(allSpikes.length)})` : ""}`;
  return [
    make("div", { key: "legend", className: "legend" }, ramp, !isLinear && block(zeroColour, "exactly 0"), block(RED, "NaN or Inf"), make("span", {}, make("i", { className: "diamond" }), diamonds)),
    make("div", { key: "map", className: "map" },
      make("div", { key: "labels", className: "labels" }, groups.map(({ label }) => label)), canvas(paint, [inputs, grid.firsts.length], "heat"),
      make("div", { key: "remarks", className: "remarks" }, groups.map(({ remark }) => remark))),
    hint(grid.firsts.some((first, at) => first !== grid.lasts[at]) && "Where steps share a cell, it has their largest value."),
  ];
}

/** Draws signed bins of one octave each, with the zeros between the signs. */
function drawDistribution(plot, { x, lowest, side, counts }) {
  const [steps, values, width] = [unpackSteps(x), unpack(counts), 2 * side + 2];
  const edge = (octave) => (octave ? figure(2 ** (lowest + octave), 2) : "0");
  const positive = Array.from({ length: side }, (_, octave) => [edge(octave), edge(octave + 1)]);
  const negative = positive.map(([low, high]) => `-${high} to ${low === "0" ? low : `-${low}`}`).reverse();
  const bins = [...negative, "0", ...positive.map((ends) => ends.join(" to ")), "NaN or Inf"];
  const columns = steps.map((_, at) => Array.from(values.subarray(at * width, (at + 1) * width)));
  const totals = columns.map((column) => column.reduce((a, b) => a + b));
  const { edges, spread } = columnsOf(steps, steps);
  const across = (cell) => bins.map((_, bin) => spread(steps.map((step, at) => cell(columns[at][bin], bin, step, totals[at]))));
  const ticks = side > 3 ? [0, side >> 1, side, 2 * side - (side >> 1), 2 * side] : [0, side, 2 * side];
  const tick = (bin) => (bin === side ? "0" : `${bin < side ? "-" : ""}${edge(Math.abs(bin - side))}`);
  draw(plot, track(), [{
    type: "heatmap", x: edges, z: across((count, _, __, total) => (count ? Math.sqrt(count / total) : null)),
    text: across((count, bin, step, total) => `step ${whole(step)}<br>${bins[bin]}: ${whole(count)} of ${whole(total)}`),
    hoverinfo: "text", hoverongaps: false, zmin: 0, showscale: false, colorscale: [[0, themed("chosen")], [1, themed("deep")]],
  }], { xaxis: { showgrid: false }, yaxis: { showgrid: false, ticks: "", range: [-0.5, width - 0.5], tickvals: ticks, ticktext: ticks.map(tick) } });
}
