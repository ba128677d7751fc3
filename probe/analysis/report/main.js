// The page as a whole, and following a live run.
const POLL_MS = 3000;
const TRACK_KEYS = ["run", "attempt", "optimizer", "rank"];
// `of` has what the section's heading says of the chosen track.
const SECTIONS = {
  findings: { title: "Findings", content: findingsSection },
  runs: { title: "Runs", content: () => data.runs.length > 2 && runsSection() },
  training: { title: "Training", content: trainingSection },
  layers: { title: "Layers", content: layersSection, of: TRACK_KEYS },
  tensors: { title: "Tensors", content: tensorsSection, of: TRACK_KEYS },
  scaling: { title: "Scaling", content: scalingSection },
  ranks: { title: "Ranks", content: ranksSection, of: ["run", "attempt", "optimizer"] },
  comparison: { title: "Comparison", content: comparisonSection },
  audit: { title: "Audit", content: auditSection, of: ["run"] },
  incidents: { title: "Incidents", content: incidentsSection, of: ["run"] },
  feed: { title: "Data and loss", content: feedSection, of: ["run"] },
};
const darkMode = matchMedia("(prefers-color-scheme: dark)");
let trouble = null; // why the page is out of date
let unseen = []; // findings that have come while the page was open
let latestShow = 0;
let lastPointer = null;
let pointerReleased = Promise.resolve();

function showAlerts() {
  const dismiss = () => { unseen = []; showAlerts(); };
  const cards = unseen.slice(-3).map((finding) => make("div", { className: `card finding ${finding.severity}`, onclick: dismiss },
    make("div", { className: "top" }, make("b", {}, `New: ${finding.rule}`), make("span", {}, placeOfFinding(finding)), evidence(finding, sectionOf(finding), "Show"), make("button", {}, "Dismiss"))));
  fill($("#alerts"), trouble && make("p", { id: "notice", className: "card finding error" }, `The page is out of date: ${trouble}`), cards);
  document.title = `${trouble ? "(offline) " : unseen.length ? `(${unseen.length}) ` : ""}${data.title} · trainprobe`;
}

function complain(error) {
  trouble = error instanceof TypeError || error.name === "TimeoutError" ? "its server does not answer." : error.message;
  showAlerts();
}

/** Fetches what the view needs. Returns false if the view has changed meanwhile. */
async function load(turn) {
  const basics = () => [...drawnPlaces().map((place) => ["curves", place]), ["grid", chosenPlace()]];
  const histories = () => wantedHistories().slice(0, MOST_HISTORIES).map(({ place, label }) => ["tensor", place, label]);
  for (const isLast of [false, true]) { // which tensor is chosen depends on the grid
    const [answers, error] = await fetchContents(isLast ? [...basics(), ...histories()] : basics());
    if (turn !== latestShow) return false;
    fetched = isLast ? answers : new Map([...fetched, ...answers]);
    if (error) complain(error);
  }
  return true;
}

function render() {
  document.documentElement.dataset.theme = view.theme === "dark" || (view.theme !== "light" && darkMode.matches) ? "dark" : "light";
  fill($("h1"), data.title, data.runs.length === 2 && make("small", {}, ` against ${data.runs[1].name}`));
  fill($("#facts"), facts());
  fill($("#controls"), data.tracks.length > 0 && controls());
  fill($("main"), Object.entries(SECTIONS).map(([id, { title, content, of }]) => {
    const children = (data.tracks.length > 0 || id === "findings") && content();
    const owner = children && of && nameOf(track(), of);
    return make("section", { id, hidden: !children, tabIndex: -1 }, make("h2", {}, title, owner && make("small", {}, ` of ${owner}`)), ...(children || []));
  }));
  fill($("nav"), ...navigation());
  document.documentElement.style.scrollPaddingTop = `${getComputedStyle($("header")).position === "sticky" ? $("header").offsetHeight + 8 : 8}px`;
  paintAll();
  if (lastPointer) moveCursor(lastPointer); // the steps under it may have moved
  revealChosenTensor();
  showAlerts();
}

async function show() {
  const turn = ++latestShow;
  document.body.ariaBusy = true;
  try {
    if (isServed && data.tracks.length && !(await load(turn))) return;
    await (isServed && pointerReleased); // new data must not end a drag
    if (turn !== latestShow) return;
    render();
  } catch (error) {
    trouble = error.message;
    showAlerts();
    console.error(error);
  }
  document.body.ariaBusy = false;
}

/** Starts at the evidence of the first finding, or else at the latest attempt of the healthiest run. */
function chooseStart() {
  const warnings = data.runs.length > 2 ? [] : data.findings.filter(({ severity }) => severity !== "info");
  const first = [...warnings, ...(data.comparison?.first ?? [])].find(({ track: place }) => hasTensors(place));
  const own = data.tracks.filter((owner, place) => hasTensors(place) && owner.run === (data.runs.length > 2 ? data.sweep.order[0] : 0));
  const latest = own.find(({ attempt }) => attempt === Math.max(...own.map((owner) => owner.attempt)));
  start = first ? { track: idOf(data.tracks[first.track]), step: String(first.step), tensor: first.tensor ?? "" } : { track: latest ? idOf(latest) : "" };
}

async function follow() {
  try {
    const [news, wasLost] = [await ask("outline", { after: data.version }), trouble !== null];
    trouble = null;
    if (news.version !== data.version) {
      const causeIn = ({ tracks }) => ({ track: place, rule, step, name }) => JSON.stringify([idOf({ ...tracks[place], rank: 0 }), rule, step, name]);
      const known = new Set(data.findings.map(causeIn(data)));
      const stillUnseen = new Set(unseen.map(causeIn(data)));
      await pointerReleased;
      unseen = news.findings.filter((finding) => finding.severity !== "info" && (!known.has(causeIn(news)(finding)) || stillUnseen.has(causeIn(news)(finding))));
      const hadTracks = data.tracks.length > 0;
      data = news;
      if (!hadTracks) chooseStart();
      readAddress();
      await show();
    } else if (wasLost) await show();
  } catch (error) {
    complain(error);
  }
  setTimeout(follow, POLL_MS);
}

document.addEventListener("pointermove", (event) => moveCursor(lastPointer = event));
document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || !$("#lines")?.open) return;
  $("#lines").open = false;
  $("#lines summary").focus();
});
document.addEventListener("pointerdown", ({ target }) => {
  if ($("#lines") && !target.closest("#lines")) $("#lines").open = false;
  if (!target.closest(".js-plotly-plot")) return;
  pointerReleased = new Promise((resolve) => {
    for (const name of ["pointerup", "pointercancel", "blur"]) window.addEventListener(name, () => setTimeout(resolve, 50), { once: true });
  });
});
window.addEventListener("popstate", async () => {
  const before = view.section;
  readAddress();
  await show();
  if (view.section && view.section !== before) scrollToSection();
});
let resizing;
window.addEventListener("resize", () => { clearTimeout(resizing); resizing = setTimeout(paintAll, 100); });
darkMode.addEventListener("change", show);
chooseStart();
readAddress();
show().then(() => {
  if (view.section) scrollToSection();
  if (isServed) follow();
});
