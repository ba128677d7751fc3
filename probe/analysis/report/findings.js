// What the rules and the comparison say, the audit and the incidents. Each function returns a section's content, or nothing.
const MOST_OPEN = 8;

/** Makes a link to the step and tensor of a finding or a difference. */
function evidence({ track: place, step, tensor }, section, text) {
  if (!hasCurves(place)) return make("span", { className: "hint" }, "--serve has the evidence");
  const [owner, span] = [data.tracks[place], spanOf(data.tracks[place])];
  const isOutside = span && (step < span[0] || step > span[1]);
  return link({ ...choosing(place), section, step: String(step), tensor: tensor ?? "", search: "", span: isOutside ? spansWith(owner, null) : view.span }, text);
}

function sectionOf(finding) {
  if (finding.rule.startsWith("audit_")) return "audit";
  if (finding.tensor !== null && finding.scope !== "loss") return "tensors";
  if (/^(rank_|straggler|collective)/.test(finding.rule)) return "ranks";
  return finding.scope === "batch" ? "feed" : "training";
}

const placeOfFinding = (finding) => [nameOf(data.tracks[finding.track]), `step ${whole(finding.step)}`].filter(Boolean).join(", ");

function findingCard(finding) {
  const top = [make("b", {}, `${finding.severity} · ${finding.rule}`), make("span", {}, placeOfFinding(finding)), finding.name && make("code", {}, finding.name)];
  return verdict(finding.severity, make("div", { className: "top" }, top, evidence(finding, sectionOf(finding), "Show the evidence")), make("p", {}, finding.message), hint(finding.advice));
}

function partingCard() {
  const { headline, agree, first, causes = [] } = data.comparison;
  const sides = make("span", {}, `A is ${data.runs[0].name}, and B is ${data.runs[1].name}`);
  const top = make("div", { className: "top" }, make("b", {}, agree ? "The runs agree" : "The runs differ"), sides, first.length > 0 && evidence(first[0], "training", "Show where"));
  return verdict(agree ? "sound" : "warning", top, make("p", {}, headline), causes.map(hint));
}

function findingsSection() {
  const cards = data.findings.map(findingCard);
  const [{ steps }, isAlone] = [data.runs[0], data.runs.length === 1];
  const isSampled = data.tracks.some(({ first, last }) => last - first >= steps);
  const none = !data.tracks.length ? "The run has no step yet." : isAlone ? `No findings in ${counted(steps, isSampled ? "recorded step" : "step")}.` : "No run has a finding of its own.";
  const rest = cards.splice(data.runs.length > 2 ? 3 : MOST_OPEN);
  const ofAll = (key) => data.runs.flatMap((run) => [run[key] ?? []].flat().map((text) => (isAlone ? text : `${run.name}: ${text}`)));
  const [endings, isSound] = [ofAll("ending"), steps > 0 && data.comparison?.agree !== false];
  return [
    data.comparison && partingCard(),
    endings.length > 2 ? folded("endings", `${whole(endings.length)} runs ended early`, endings) : endings.map((text) => verdict("info", text)),
    cards.length ? cards : verdict(isSound ? "sound" : "info", none),
    rest.length > 0 && make("details", { key: "more" }, make("summary", {}, counted(rest.length, "more finding")), rest),
    hint(data.more_findings && `trainprobe diagnose lists ${whole(data.more_findings)} more.`),
    folded("problems", `${counted(ofAll("problems").length, "problem")} with the files`, ofAll("problems")),
    folded("unchecked", "Rules that could not be checked", ofAll("unchecked").slice(0, 300)),
  ];
}

function comparisonSection() {
  if (!data.comparison) return null;
  const { first, more, spread = [], settings = [], unmatched = [] } = data.comparison;
  if (!first.length && !settings.length && !unmatched.length) return null;
  const names = data.runs.map(({ name }) => name);
  const rows = first.map((row) => [row.tensor === null ? row.cells[0] : evidence(row, "tensors", row.cells[0]), ...row.cells.slice(1)]);
  const series = { x: spread.map(([step]) => step), y: spread.map(([, share]) => share), colour: PALETTE[0] };
  const chart = spread.length > 0 && first.length > 0 && lineChart("spread", "Share of rows that differ", data.tracks[first[0].track], [series], { note: "Up to 50 steps from the first difference." });
  return [
    table(["first to differ", "scope", "in", ...names], rows), hint(more && `${whole(more)} more differ in that step.`),
    table(["setting or version", ...names], settings), chart && make("div", { className: "charts" }, chart), folded("unmatched", "Not compared", unmatched),
  ];
}

function auditSection() {
  const { audit } = data.runs[track().run];
  const [failed, passed, unchecked] = ["failed", "passed", "not checked"].map((outcome) => audit.filter((row) => row[2] === outcome));
  return audit.length > 0 && [
    verdict(failed.length ? "warning" : passed.length ? "sound" : "info", `${failed.length} failed, ${passed.length} passed, ${unchecked.length} not checked.`),
    table(["experiment", "what must hold", "outcome", "step", "what was measured"], [...failed, ...passed]),
    folded("unchecked", "Not checked", unchecked.map(([experiment, part, , , reason]) => `${part} (${experiment}): ${reason}`)),
  ];
}

function incidentsSection() {
  const { incidents } = data.runs[track().run];
  return incidents.length > 0 && [table(["attempt", "rank", "optimizer", "step", "what the replay showed", "saved in"], incidents), hint("run.incidents() restores them.")];
}
