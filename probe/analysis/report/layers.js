// How each layer of the chosen track is doing, in words and as a heat map that is folded by the module tree. And the ranks.
const MOST_ROWS = 48;
const ALARMING_ZERO = ["update_ratio", "grad", "output", "grad_output"];
const HIGHEST_COUNTS = ["dead", "max_logit"];
const UNUSUAL = 2; // times the median layer's update ratio
const RECENT = 5; // buckets

/** Returns the rows in at most MOST_ROWS groups: by the deepest modules that fit, or else by neighbours. */
function groupsOf(rows, tensors) {
  const parts = new Map(rows.map((row) => [row, tensors[row].label.split(".")]));
  const atDepth = (depth) => [...Map.groupBy(rows, (row) => parts.get(row).slice(0, depth).join("."))].map(([name, members]) => ({ name, members }));
  const deepest = rows.reduce((most, row) => Math.max(most, parts.get(row).length), 1);
  let groups = atDepth(1);
  for (let depth = 2; depth <= deepest; depth++) {
    const next = atDepth(depth);
    if (next.length > MOST_ROWS && groups.length > 3) break;
    groups = next;
    if (next.length > MOST_ROWS) break;
  }
  const size = Math.ceil(groups.length / MOST_ROWS);
  return [...Map.groupBy(groups, (_, at) => Math.floor(at / size)).values()].map((neighbours) => {
    const members = neighbours.flatMap((group) => group.members);
    const name = neighbours.length > 1 ? `${neighbours[0].name} … ${neighbours.at(-1).name}` : neighbours[0].name;
    return { name: members.length > 1 ? name : tensors[members[0]].label, members };
  });
}

/** Returns the weight matrices among the rows, or else those that are trained and no bias. A bias starts near 0, so its ratios mislead. */
function typicalRows(rows, tensors) {
  return [({ kind }) => kind === "matrix", ({ kind, label }) => kind !== "frozen" && !/(bias|beta)$/.test(label), () => true]
    .map((isTypical) => rows.filter((row) => isTypical(tensors[row]))).find(({ length }) => length) ?? [];
}

/** Returns, for each bucket, the median of the typical rows' values above 0. */
function baselineOf(layer, tensors) {
  const series = typicalRows([...layer.keys()], tensors).map((row) => layer.get(row).values);
  return series[0].map((_, at) => median(series.map((values) => values[at]).filter((value) => value > 0 && value < Infinity)) ?? 0);
}

/** Returns for each row what the steps in sight show: its `usual` value of each measure, its `pace`, and whether it `isBad` or `isStill`. */
function assess({ grid, tensors }) {
  const [first, last] = stepsInSight(track());
  const inSight = [...grid.firsts.keys()].filter((at) => grid.lasts[at] >= first && grid.firsts[at] <= last);
  const stride = Math.max(1, ...inSight.map((at) => grid.lasts[at] - grid.firsts[at] + 1));
  // Single steps near a finding must not outvote the stretches elsewhere.
  const even = inSight.filter((at, index) => !index || Math.floor(grid.firsts[at] / stride) > Math.floor(grid.firsts[at - 1] / stride));
  const baselines = new Map(["update_ratio", "grad"].filter((key) => grid.layers.has(key)).map((key) => [key, baselineOf(grid.layers.get(key), tensors)]));
  return tensors.map((tensor, row) => {
    const usualOf = (key) => median(even.map((at) => grid.layers.get(key)?.get(row)?.values[at]).filter(Number.isFinite));
    const multiples = (key, buckets) => buckets.map((at) => grid.layers.get(key)?.get(row)?.values[at] / (baselines.get(key)?.[at] || NaN)).filter(Number.isFinite);
    const isBad = [...grid.layers.values()].some((layer) => layer.has(row) && inSight.some((at) => layer.get(row).values[at] === Infinity));
    // Weight decay and momentum go on moving a tensor that gets no gradient.
    const gradients = inSight.slice(-20 * RECENT).map((at) => grid.layers.get("grad")?.get(row)?.values[at]).filter(Number.isFinite);
    const recent = [gradients, multiples("update_ratio", inSight.slice(-20 * RECENT))].map((values) => values.slice(-RECENT));
    const isStill = tensor.kind !== "frozen" && recent.some((values) => values.length > 1 && values.every((value) => !value));
    return { ...tensor, row, isBad, isStill, pace: median(multiples("update_ratio", even)), usual: Object.fromEntries(["update_ratio", "grad", "dead"].map((key) => [key, usualOf(key)])) };
  });
}

function remarkOn(members, health, tensors) {
  const typical = typicalRows(members, tensors).map((row) => health[row]);
  const [still, pace] = [typical.filter(({ isStill }) => isStill), median(typical.map((layer) => layer.pace).filter((value) => value > 0))];
  const dead = Math.max(...members.map((row) => health[row].usual.dead ?? 0));
  const remark = (className, words) => make("span", { className }, words);
  if (members.some((row) => health[row].isBad)) return remark("bad", "has NaN or Inf");
  if (still.length) return remark("bad", still.length < typical.length ? `${still.length} not learning` : "not learning");
  if (dead >= 0.1) return remark(dead >= 0.5 ? "bad" : "", `${Math.round(100 * dead)}% dead units`);
  if (!pace) return remark("", typical[0].kind === "frozen" ? "frozen" : " ");
  return remark("", pace >= UNUSUAL ? `${figure(pace, 2)}× faster` : pace <= 1 / UNUSUAL ? `${figure(1 / pace, 2)}× slower` : "usual pace");
}

function layerWords(health, tensors) {
  const named = ({ label }) => link({ tensor: label, section: "tensors" }, make("code", {}, label));
  const listOf = (layers) => [...layers.slice(0, 3).flatMap((layer, at) => [at > 0 && ", ", named(layer)]), layers.length > 3 ? ` and ${whole(layers.length - 3)} more.` : "."];
  const typical = typicalRows([...tensors.keys()], tensors).map((row) => health[row]);
  const [one, many] = typical[0]?.kind === "matrix" ? ["weight matrix", "weight matrices"] : ["tensor", "tensors"];
  const ranked = (key, layers = typical) => layers.filter(({ usual }) => usual[key] > 0).sort((a, b) => b.usual[key] - a.usual[key]);
  const [moving, pulled, [deadest]] = [ranked("update_ratio").filter(({ isStill }) => !isStill), ranked("grad").filter(({ isStill }) => !isStill), ranked("dead", health)];
  const [bad, still] = [health.filter(({ isBad }) => isBad), typical.filter(({ isStill }) => isStill)];
  const percent = ({ usual }) => `${figure(100 * usual.update_ratio, 2)}%`;
  const sentences = [
    bad.length > 0 && ["NaN or Inf is in ", ...listOf(bad)],
    still.length > 0 && [`${counted(still.length, one, many)} ${still.length > 1 ? "have" : "has"} had no gradient or no update in the last steps: `, ...listOf(still)],
    moving.length > 1 && [`Of ${whole(moving.length)} ${many} that learn, `, named(moving[0]), ` is the fastest: a step changes it by ${percent(moving[0])}. `,
      named(moving.at(-1)), ` is the slowest, at ${percent(moving.at(-1))}, and the median is ${figure(100 * median(moving.map(({ usual }) => usual.update_ratio)), 2)}%.`],
    moving.length === 1 && ["A step changes ", named(moving[0]), ` by ${percent(moving[0])}.`],
    pulled.length > 1 && ["The gradient is largest in ", named(pulled[0]), `, and ${figure(pulled[0].usual.grad / pulled.at(-1).usual.grad, 2)} times smaller in `, named(pulled.at(-1)), "."],
    deadest?.usual.dead >= 0.1 && [named(deadest), ` has the most dead units: ${Math.round(100 * deadest.usual.dead)}%.`],
  ].filter(Boolean);
  return sentences.length > 0 && make("ul", { key: "words", className: "card words" }, sentences.map((parts) => make("li", {}, parts)));
}

function missingTensors() {
  return [isServed ? verdict("warning", "This could not be loaded.") : hint("The tensors of this run or rank are left out of this file. trainprobe report --serve has them.")];
}

function layersSection() {
  const content = contentOf("grid", chosenPlace());
  if (!content?.grid) return missingTensors();
  const { grid, tensors } = content;
  if (!grid.layers.size) return null;
  const suspects = data.findings.filter((finding) => finding.track === chosenPlace() && finding.severity !== "info").map(({ scope }) => scope);
  const key = [view.layer, ...suspects, ...grid.layers.keys()].find((candidate) => grid.layers.has(candidate));
  const [layer, health] = [grid.layers.get(key), assess(content)];
  const isNamed = (row) => data.findings.some((finding) => finding.track === chosenPlace() && finding.tensor === tensors[row].label);
  const isNotable = (row) => ["matrix", "module", "buffer"].includes(tensors[row].kind) || health[row].isBad || health[row].isStill || isNamed(row);
  const canHide = [...layer.keys()].some((row) => tensors[row].kind === "matrix") && ![...layer.keys()].every(isNotable);
  let groups = groupsOf([...layer.keys()].filter((row) => !canHide || view.all || isNotable(row)), tensors);
  const opened = [];
  for (const name of view.fold) {
    const group = groups.find((candidate) => candidate.name === name);
    if (!group) break;
    opened.push(name);
    groups = groupsOf(group.members, tensors);
  }
  const [isAlarming, takesHighest] = [ALARMING_ZERO.includes(key), HIGHEST_COUNTS.includes(key)];
  const pick = (sorted, lowest) => (takesHighest ? sorted.at(-1) : isAlarming && lowest === 0 ? sorted[0] : sorted[(sorted.length - 1) >> 1]);
  const open = (row, step = view.step) => go({ tensor: tensors[row].label, step: String(step), search: "", section: "tensors" });
  const rows = groups.map(({ name, members }) => ({
    members, rows: representatives(layer, members, typicalRows(members, tensors), pick), remark: remarkOn(members, health, tensors),
    label: members.length > 1
      ? make("button", { key: name, className: "group", onclick: () => go({ fold: [...opened, name] }) }, breakable(`${name} (${whole(members.length)})\u00a0▸`))
      : make("button", { key: name, onclick: () => open(members[0]) }, breakable(name)),
  }));
  const canCompare = layer.size > 2 && !takesHighest;
  const isRelative = canCompare && (view.relative ? view.relative === "1" : key === "update_ratio");
  const relative = make("input", { type: "checkbox", checked: isRelative, onchange: () => go({ relative: isRelative ? "0" : "1" }) });
  const all = make("input", { type: "checkbox", checked: Boolean(view.all), onchange: () => go({ all: view.all ? "" : "1", fold: [] }) });
  const trail = ["all tensors", ...opened].map((name, depth) => make("button", { onclick: () => go({ fold: opened.slice(0, depth) }) }, `${name} ›`));
  const folding = `A folded row shows ${takesHighest ? "its highest value" : "its median weight matrix"}, unless a member is NaN${isAlarming ? " or a matrix is 0" : ""}: click its name to open it. `;
  return [
    layerWords(health, tensors),
    tabs([...grid.layers.keys()].map((other) => [other, titleOf(other)]), key, (other) => go({ layer: other, fold: [], relative: "" }),
      make("span", { className: "options" }, canCompare && make("label", { key: "relative" }, relative, "against each step's median layer"), canHide && make("label", { key: "all" }, all, "with biases and norms"))),
    make("div", { key: "map", className: "card" },
      make("p", { key: "meaning", className: "meaning" }, MEASURES[key][1]), opened.length > 0 && make("p", { key: "trail", className: "trail" }, trail),
      heatMap({
        grid, layer, groups: rows, nameOfRow: (row) => tensors[row].label, onCell: open, inputs: [key, opened, isRelative, view.all, content.stamp],
        baseline: isRelative && baselineOf(layer, tensors), isShare: key === "dead", isAlarming,
      })),
    hint(`${groups.some(({ members }) => members.length > 1) ? folding : ""}Click a cell for its tensor. The words are medians over the steps in sight.`),
  ];
}

function ranksSection() {
  const ofRanks = data.runs[track().run].ranks.find(({ attempt, optimizer }) => attempt === track().attempt && optimizer === track().optimizer);
  if (!ofRanks || !Object.keys(ofRanks.grid.layers).length) return null;
  const [grid, { ranks, fold }] = [unpackGrid(ofRanks.grid), ofRanks];
  const key = grid.layers.has(view.ranks) ? view.ranks : grid.layers.keys().next().value;
  const layer = grid.layers.get(key);
  const nameOfRow = (row) => (fold > 1 ? `${fold} ranks from ${ranks[row]}` : `rank ${ranks[row]}`);
  const groups = [...Map.groupBy(ranks.keys(), (row) => Math.floor(row / Math.ceil(ranks.length / 64))).values()].map((members) => ({
    members, rows: representatives(layer, members, members, (sorted) => sorted.at(-1)),
    label: make("span", {}, members.length > 1 ? `${nameOfRow(members[0])} … ${nameOfRow(members.at(-1))}` : nameOfRow(members[0])),
  }));
  return [
    tabs([...grid.layers.keys()].map((other) => [other, titleOf(other)]), key, (other) => go({ ranks: other })),
    make("div", { key: "map", className: "card" }, heatMap({ grid, layer, groups, nameOfRow, onCell: (_, step) => go({ step: String(step) }), inputs: [key] })),
    hint("Where ranks hold shards, each one's gradient norm is that of its own."),
  ];
}
