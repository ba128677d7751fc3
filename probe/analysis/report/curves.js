// The curves of whole tracks, such as the loss. Each optimizer has charts of its own.
/** Returns a track's colour. Each run and attempt keeps its own, and a second rank of it gets a spare one. */
function colourOf(place, drawn = drawnPlaces()) {
  const launchOf = (other) => `${data.tracks[other].run} ${data.tracks[other].attempt}`;
  const launches = [...new Set([...data.tracks.keys()].map(launchOf))];
  const alike = drawn.filter((other) => data.tracks[other].optimizer === data.tracks[place].optimizer);
  const spares = alike.filter((other, at) => alike.slice(0, at).some((earlier) => launchOf(earlier) === launchOf(other)));
  return colourAt(spares.includes(place) ? launches.length + spares.indexOf(place) : launches.indexOf(launchOf(place)));
}

const lineName = (place) => nameOf(data.tracks[place], ["run", "attempt", "rank"]);

function thinnedNote(curves) {
  const thinned = curves.find((curve) => curve.x.length < curve.of);
  const advice = isServed ? "Zoom in for all." : "--serve has all.";
  return thinned && `${whole(thinned.x.length)} of ${counted(thinned.of, "step")}: the extremes of each stretch, and those near a finding. ${advice}`;
}

function chartsOf(places, isWanted, isOneOfSeveral) {
  const lines = places.map((place, at) => ({ place, name: lineName(place), colour: colourOf(place, places), width: places.length === 2 && !at ? 3.2 : 1.4 }));
  const curves = lines.flatMap((line) => (contentOf("curves", line.place)?.curves ?? []).filter(isWanted).map((curve) => ({ ...curve, ...line })));
  const owner = data.tracks[places[0]];
  const resumed = lines.filter(({ place }) => data.tracks[place].attempt > 0);
  const shapes = resumed.map(({ place, colour }) => upright(data.tracks[place].first, colour, "dash", resumed.length === 1 && `attempt ${data.tracks[place].attempt}`));
  const charts = [...Map.groupBy(curves, ({ group, key }) => [group, key, owner.optimizer].filter(Boolean).join("."))].map(([id, series]) => {
    const title = `${series[0].group ? series[0].key : titleOf(series[0].key)}${isOneOfSeveral ? `, optimizer ${owner.optimizer}` : ""}`;
    return lineChart(id, title, owner, series, { shapes, note: thinnedNote(series), inputs: series.map(({ place }) => contentOf("curves", place).stamp) });
  });
  return charts.length > 0 && make("div", { key: owner.optimizer }, isOneOfSeveral && make("h3", {}, `Optimizer ${owner.optimizer}`),
    lines[0].name && legend(lines), make("div", { key: "charts", className: "charts" }, charts));
}

function curvesOfEachOptimizer(isWanted) {
  const groups = [...Map.groupBy(drawnPlaces(), (place) => data.tracks[place].optimizer).values()];
  return groups.map((places) => chartsOf(places, isWanted, groups.length > 1)).filter(Boolean);
}

function trainingSection() {
  const omitted = [...new Set(drawnPlaces().flatMap((place) => contentOf("curves", place)?.omitted ?? []))];
  const absent = data.tracks.filter((_, place) => !hasCurves(place));
  const unloaded = drawnPlaces().filter((place) => !contentOf("curves", place));
  const [charts, { name, timing }] = [curvesOfEachOptimizer((curve) => curve.group !== "feed"), data.runs[track().run]];
  return [
    unloaded.length > 0 && verdict("warning", `${counted(unloaded.length, "line")} could not be loaded.`),
    charts.length ? charts : hint("No step is in sight."),
    timing.map((text) => make("p", { key: "timing", className: "card timing" }, data.runs.length > 1 ? `${name}: ${text}` : text)),
    folded("omitted", `${counted(omitted.length, "curve")} left out, which run.steps() and run.batches() have`, omitted),
    folded("absent", `${whole(absent.length)} ranks or attempts are left out of this file. trainprobe report --serve has all`, absent.slice(0, 100).map((owner) => nameOf(owner))),
  ];
}

function feedSection() {
  const { losses, fields } = data.runs[track().run];
  return losses.length + fields.length > 0 && [
    curvesOfEachOptimizer((curve) => curve.group === "feed"),
    table(["optimizer", "loss", "reduction", "passes", "labels a pass", "chance"], losses),
    table(["phase", "module", "field", "batches", "first shape", "type", "min", "max", "mean", "standard deviation", "NaN, Inf"], fields),
    hint(data.tracks.length > data.runs.length && "These tables are over all attempts and ranks."),
  ];
}
