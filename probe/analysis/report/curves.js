// The run-wide curves. Each optimizer has charts of its own, and each run and attempt one colour everywhere.
function colourOf(one) {
  const owners = [...new Set(data.tracks.map(({ run, attempt }) => `${run} ${attempt}`))];
  return COLOURS[owners.indexOf(`${one.run} ${one.attempt}`) % COLOURS.length];
}

function legend(tracks) {
  const entry = (one) => make("span", {}, make("i", { style: `background: ${colourOf(one)}` }), nameOf(one, ["run", "attempt", "rank"]));
  return nameOf(tracks[0], ["run", "attempt", "rank"]) ? make("div", { className: "legend" }, ...tracks.map(entry)) : "";
}

function thinnedNote(curves) {
  const thinned = curves.find((curve) => curve.x.length < curve.of);
  const advice = isServed ? "Zoom in for all." : "--serve has all.";
  return thinned && `${whole(thinned.x.length)} of ${counted(thinned.of, "step")}: the extremes of each stretch, and those near a finding. ${advice}`;
}

/** Returns whether there are any. */
function appendCurves(body, places, isWanted) {
  const tracks = places.map((place) => data.tracks[place]);
  const charts = Map.groupBy(
    places.flatMap((place) => contents.get(place).curves.filter(isWanted).map((curve) => ({ ...curve, owner: data.tracks[place] }))),
    (curve) => `${curve.group} ${curve.key}`,
  );
  if (!charts.size) return false;
  const optimizer = nameOf(tracks[0], ["optimizer"]);
  const title = ([{ key, group }]) => [group ? key : titleOf(key), optimizer].filter(Boolean).join(", ");
  const cards = [...charts.values()].map((curves) => card(title(curves), thinnedNote(curves)));
  body.append(optimizer && make("h3", {}, optimizer.replace("o", "O")), legend(tracks), make("div", { className: "charts" }, ...cards));
  const resumes = tracks.filter((one) => one.attempt > 0).map((one) => upright(one.first, colourOf(one), "dash", `attempt ${one.attempt}`));
  const widest = { ...tracks[0], first: Math.min(...tracks.map((one) => one.first)), last: Math.max(...tracks.map((one) => one.last)) };
  [...charts.values()].forEach((curves, index) => {
    // The first run's line is wider, so that it stays in sight where the second's is the same.
    const series = curves.map(({ x, y, owner }) => ({ x, y, colour: colourOf(owner), name: nameOf(owner), width: owner.run < data.runs.length - 1 ? 3 : 1.5 }));
    drawLines(cards[index].querySelector(".plot"), widest, series, { shapes: resumes });
  });
  return true;
}

const byOptimizer = () => [...Map.groupBy(drawnTracks(), (place) => data.tracks[place].optimizer).values()];

function showTraining() {
  const body = $("#training .body");
  refill(body, ...data.runs[track().run].timing.map((text) => make("p", { className: "card timing" }, text)));
  const shown = byOptimizer().map((places) => appendCurves(body, places, (curve) => curve.group !== "feed"));
  const omitted = [...new Set(drawnTracks().flatMap((place) => contents.get(place).omitted))];
  const absent = isServed ? [] : data.tracks.filter((_, place) => !(place in data.contents));
  body.append(
    folded(`${counted(omitted.length, "curve")} left out, which run.steps() and run.batches() have`, omitted),
    folded(`${whole(absent.length)} ranks or attempts are left out of this file. trainprobe report --serve has all`, absent.slice(0, 100).map((one) => nameOf(one))),
  );
  return shown.includes(true);
}

function showFeed() {
  const [body, { losses, fields }] = [$("#feed .body"), data.runs[track().run]];
  refill(body,
    table(["optimizer", "loss", "reduction", "passes", "labels a pass", "chance"], losses),
    table(["phase", "module", "field", "batches", "first shape", "type", "min", "max", "mean", "standard deviation", "NaN, Inf"], fields),
    hint(data.tracks.length > 1 && "These tables are over all attempts and ranks."));
  byOptimizer().forEach((places) => appendCurves(body, places, (curve) => curve.group === "feed"));
  return losses.length + fields.length > 0;
}
