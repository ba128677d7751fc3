// What the rules and the comparison say, the audit and the incidents.
const MOST_OPEN = 8;

function evidence(one, section, text) {
  const onclick = (event) => {
    event.preventDefault();
    Object.assign(state, { track: one.track, step: one.step, row: one.row ?? 0, folds: [] });
    const span = spanOf(track());
    if (span && (one.step < span[0] || one.step > span[1])) state.spans.delete(track().optimizer);
    show().then(() => $($(`#${section}`).hidden ? "#training" : `#${section}`).scrollIntoView());
  };
  return isServed || one.track in data.contents ? make("a", { href: `#${section}`, onclick }, text) : make("span", { className: "hint" }, "--serve has the evidence");
}

function sectionOf(finding) {
  if (finding.rule.startsWith("audit_")) return "audit";
  if (finding.row !== null && finding.scope !== "loss") return "tensors";
  if (/^(rank_|straggler|collective)/.test(finding.rule)) return "ranks";
  return finding.scope === "batch" ? "feed" : "training";
}

function findingCard(one) {
  const place = [nameOf(data.tracks[one.track]), `step ${whole(one.step)}`].filter(Boolean).join(", ");
  const top = [make("b", {}, `${one.severity} · ${one.rule}`), make("span", {}, place), one.name && make("code", {}, one.name)];
  return make("div", { className: `card finding ${one.severity}` },
    make("div", { className: "top" }, ...top, evidence(one, sectionOf(one), "Show the evidence")), make("p", {}, one.message), hint(one.advice));
}

function showFindings() {
  const cards = data.findings.map(findingCard);
  const [{ steps }, isAlone] = [data.runs[0], data.runs.length === 1];
  const isSampled = data.tracks.some((one) => one.last - one.first >= steps);
  const none = steps ? `No findings in ${isAlone ? counted(steps, isSampled ? "recorded step" : "step") : "either run"}.` : "The run has no step yet.";
  const rest = cards.splice(MOST_OPEN);
  $("#findings .body").replaceChildren(
    ...data.runs.filter((run) => run.ending).map((run) => make("div", { className: "card finding info" }, run.ending)),
    ...(cards.length ? cards : [make("div", { className: "card finding sound" }, none)]),
    rest.length ? make("details", {}, make("summary", {}, counted(rest.length, "more finding")), ...rest) : "",
    hint(data.more_findings && `trainprobe diagnose lists ${whole(data.more_findings)} more.`),
    ...data.runs.flatMap(({ name, problems, unchecked }) => [
      folded(`${counted(problems.length, "problem")} with the files${isAlone ? "" : ` of ${name}`}`, problems),
      folded(`Rules that could not be checked${isAlone ? "" : ` in ${name}`}`, unchecked),
    ]),
  );
}

function showComparison() {
  if (!data.comparison) return false;
  const { headline, agree, first, more, causes = [], spread = [], settings = [], unmatched = [] } = data.comparison;
  const names = data.runs.map((run) => run.name);
  const rows = first.map((one) => [one.row === null ? one.cells[0] : evidence(one, "tensors", one.cells[0]), ...one.cells.slice(1)]);
  const chart = spread.length ? card("Share of rows that differ", "Up to 50 steps from the first difference.") : "";
  refill($("#comparison .body"),
    make("div", { className: `card finding ${agree ? "sound" : "error"}` }, headline, ...causes.map(hint), hint(`A is ${names[0]}, and B is ${names[1]}.`)),
    table(["first to differ", "scope", "in", "A", "B"], rows), hint(more && `${whole(more)} more differ in that step.`),
    make("div", { className: "charts" }, chart, table(["setting or version", "A", "B"], settings)), folded("Not compared", unmatched));
  if (chart) {
    const series = { x: spread.map(([step]) => step), y: spread.map(([, share]) => share), colour: COLOURS[0] };
    drawLines(chart.querySelector(".plot"), data.tracks[first[0].track], [series], { yaxis: { range: [0, 1.05], tickformat: ".0%" } });
  }
  return true;
}

function showAudit() {
  const { audit } = data.runs[track().run];
  const having = (outcome) => audit.filter((row) => row[2] === outcome);
  const [failed, passed, unchecked] = ["failed", "passed", "not checked"].map(having);
  const verdict = `${failed.length} failed, ${passed.length} passed, ${unchecked.length} not checked.`;
  refill($("#audit .body"),
    make("div", { className: `card finding ${failed.length ? "warning" : passed.length ? "sound" : "info"}` }, verdict),
    table(["experiment", "what must hold", "outcome", "step", "what was measured"], [...failed, ...passed]),
    folded("Not checked", unchecked.map(([experiment, part, , , reason]) => `${part} (${experiment}): ${reason}`)));
  return audit.length > 0;
}

function showIncidents() {
  const { incidents } = data.runs[track().run];
  $("#incidents .body").replaceChildren(
    table(["attempt", "rank", "optimizer", "step", "what the replay showed", "saved in"], incidents), hint("run.incidents() restores them."));
  return incidents.length > 0;
}
