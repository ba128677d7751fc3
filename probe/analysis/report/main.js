// The page as a whole: its controls, and following a live run.
const POLL_MS = 3000;
const TITLED = { audit: ["run"], incidents: ["run"], feed: ["run"], layers: undefined, tensors: undefined, ranks: ["run", "attempt", "optimizer"] };

function showTensors() {
  const { tensors, grid, distributions } = content();
  if (!tensors.length || !(isServed || grid.layers.size || distributions.tensors.length)) return false;
  state.row = Math.min(state.row, tensors.length - 1);
  showList();
  return true;
}

const SECTIONS = {
  comparison: showComparison, audit: showAudit, incidents: showIncidents, training: showTraining, feed: showFeed,
  layers: showLayers, tensors: showTensors, ranks: showRanks,
};

function complain(error) {
  Object.assign($("#notice"), { hidden: false, textContent: `The page is out of date: ${error.message}` });
}

function showControls() {
  const options = [...data.tracks.entries()].filter(([place]) => isServed || place in data.contents).map(([place, one]) => new Option(nameOf(one), place));
  $("#track").replaceChildren(...options);
  Object.assign($("#track"), { value: state.track, hidden: options.length < 2 });
  $("#marked").textContent = state.step === null ? "" : `┊ step ${whole(state.step)}`;
  $("#span").hidden = !options.length;
  if (options.length && !$("#span").contains(document.activeElement?.closest("input"))) {
    const alike = data.tracks.filter((one) => one.optimizer === track().optimizer);
    const all = [Math.min(...alike.map((one) => one.first)), Math.max(...alike.map((one) => one.last))];
    [$("#span").first.value, $("#span").last.value] = spanOf(track()) ?? all;
  }
}

async function show() {
  document.body.ariaBusy = true;
  try {
    if (isServed) await fetchContents();
    showControls();
    const top = window.scrollY;
    for (const [id, showSection] of Object.entries(SECTIONS)) {
      const section = $(`#${id}`);
      section.hidden = false; // a plot takes its size from its place
      section.hidden = !(data.tracks.length && showSection());
      const owner = !section.hidden && id in TITLED && nameOf(track(), TITLED[id]);
      section.firstChild.replaceChildren(section.firstChild.firstChild, owner ? make("small", {}, ` of ${owner}`) : "");
    }
    if (!$("#tensors").hidden) await showHistory();
    if (!isServed || window.scrollY < top) window.scrollTo(0, top);
    const visible = [...document.querySelectorAll("section:not([hidden])")];
    $("nav").replaceChildren(...visible.map((section) => make("a", { href: `#${section.id}` }, section.firstChild.firstChild.textContent)));
  } catch (error) {
    complain(error);
    console.error(error);
  }
  document.body.ariaBusy = false;
}

function zoom(owner, span) {
  if (span) state.spans.set(owner.optimizer, span.toSorted((a, b) => a - b));
  else state.spans.delete(owner.optimizer);
  setTimeout(show); // once Plotly has finished with the chart that was dragged
}

function showOutline() {
  const facts = data.runs.map((run, index) => {
    const count = (key) => counted(new Set(data.tracks.filter((one) => one.run === index).map((one) => one[key])).size, key);
    const words = [counted(run.steps, "step"), counted(run.tensors, "tensor"), count("rank"), count("attempt"), run.is_finished ? "finished" : "running, or cut short"];
    return make("div", {}, `${data.runs.length > 1 ? `${run.name}: ` : ""}${words.join(" · ")}`);
  });
  $("#facts").replaceChildren(...facts);
  showFindings();
}

/** The first finding's evidence, or else the latest attempt. */
function chooseStart() {
  const available = (one) => isServed || one.track in data.contents;
  const start = [...data.findings.filter((one) => one.severity !== "info"), ...(data.comparison?.first ?? [])].find(available);
  const places = [...data.tracks.keys()].filter((place) => available({ track: place }) && data.tracks[place].run === 0);
  const latest = places.find((place) => data.tracks[place].attempt === data.tracks[places.at(-1)].attempt);
  Object.assign(state, start ? { track: start.track, step: start.step, row: start.row ?? 0 } : { track: latest ?? 0 });
}

function chooseTrack(place) {
  const name = content()?.tensors[state.row]?.[0];
  const isAlike = data.tracks[place].optimizer === track().optimizer;
  Object.assign(state, { track: place, folds: [], step: isAlike ? state.step : null });
  const findRow = () => { state.row = Math.max(content().tensors.findIndex(([other]) => other === name), 0); };
  document.body.ariaBusy = true;
  (isServed ? fetchContents() : Promise.resolve()).then(findRow).then(show, complain);
}

async function follow() {
  try {
    const news = await ask("outline", { after: data.version });
    $("#notice").hidden = true;
    if (news.version !== data.version) {
      const identity = (one) => JSON.stringify([one?.run, one?.attempt, one?.optimizer, one?.rank]);
      const [before, hadFindings] = [identity(track()), JSON.stringify(data.findings)];
      data = news;
      state.track = Math.max(data.tracks.map(identity).indexOf(before), 0);
      const isOpen = [...document.querySelectorAll("#findings details")].map((one) => one.open);
      showOutline();
      if (hadFindings === JSON.stringify(data.findings)) document.querySelectorAll("#findings details").forEach((one, at) => { one.open = isOpen[at]; });
      await show();
    }
  } catch (error) {
    complain(error);
  }
  setTimeout(follow, POLL_MS);
}

$("#track").onchange = () => chooseTrack(Number($("#track").value));
$("#search").oninput = showList;
$("#span").onsubmit = (event) => {
  event.preventDefault();
  const span = [$("#span").first.valueAsNumber, $("#span").last.valueAsNumber];
  zoom(track(), span.some(Number.isNaN) ? null : span);
};
$("#span").onreset = () => zoom(track(), null);
if (data.runs.length > 1) $("h1").append(make("small", {}, ` against ${data.runs[1].name}`));
for (const [place, packed] of Object.entries(data.contents ?? {})) contents.set(Number(place), unpackContent(packed));
chooseStart();
showOutline();
show().then(() => isServed && follow());
