// The report's data, from the file or from its server. A track is one optimizer's steps on one rank of one attempt of one run.
let data = JSON.parse($("#data").textContent);
const isServed = !data.contents;
const PATIENCE_MS = 120000;
const ARRAYS = { u1: Uint8Array, u2: Uint16Array, f4: Float32Array, f8: Float64Array };

const unpack = ([kind, text]) => new ARRAYS[kind](Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);

function unpackSteps(stretches) {
  const steps = [];
  for (let at = 0; at < stretches.length; at += 3) {
    const [first, stride, count] = stretches.slice(at, at + 3);
    for (let index = 0; index < count; index++) steps.push(first + index * stride);
  }
  return steps;
}

/** Each layer maps a row to the largest value of each bucket of steps, and the step that had it. */
function unpackGrid(grid) {
  const [firsts, lasts] = [grid.firsts, grid.lasts].map((packed) => Array.from(unpack(packed)));
  const layers = Object.entries(grid.layers).map(([key, layer]) => {
    const [values, offsets] = [layer.values, layer.offsets].map(unpack);
    const cut = (array, index) => Array.from(array.subarray(index * firsts.length, (index + 1) * firsts.length));
    const series = (index) => ({ values: cut(values, index), steps: cut(offsets, index).map((offset, at) => firsts[at] + offset) });
    return [key, new Map(Array.from(unpack(layer.rows), (row, index) => [row, series(index)]))];
  });
  const byKey = new Map(layers);
  for (const [row, ratios] of byKey.get("update_ratio") ?? []) { // no ratio is stored for a weight that has NaN or Inf
    const { values = [], steps } = byKey.get("param_post")?.get(row) ?? {};
    values.forEach((value, at) => { if (value === Infinity) [ratios.values[at], ratios.steps[at]] = [value, steps[at]]; });
  }
  return { firsts, lasts, layers: byKey };
}

function unpackContent(content) {
  const curves = content.curves?.map((curve) => ({ ...curve, x: unpackSteps(curve.x), y: Array.from(unpack(curve.y)) }));
  const tensors = content.tensors?.map(([label, words, kind]) => ({ label, words, kind }));
  return { ...content, curves, tensors, grid: content.grid && unpackGrid(content.grid) };
}

const embedded = new Map(Object.entries(data.contents ?? {}).map(([place, content]) => [Number(place), unpackContent(content)]));
let fetched = new Map(); // the server's answers that the present view uses
const hasCurves = (place) => isServed || embedded.has(place);
const hasTensors = (place) => isServed || Boolean(embedded.get(place)?.grid);

async function ask(route, query) {
  const answer = await fetch(`${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

/** Returns what is known of a track's "curves", its "grid" or one "tensor". It is undefined if the server could not be asked. */
const contentOf = (route, place, label = "") => (isServed ? fetched.get(JSON.stringify([route, place, label])) : embedded.get(place));

/** Asks the server for each `[route, place, label]` that is out of date, and returns the answers and the first error. */
async function fetchContents(requests) {
  const [answers, errors] = [new Map(), []];
  await Promise.all(requests.map(async ([route, place, label = ""]) => {
    const [key, span] = [JSON.stringify([route, place, label]), spanOf(data.tracks[place])];
    const stamp = JSON.stringify([data.version, span]);
    const query = { track: place, label, ...(span && { first: span[0], last: span[1] }) };
    try {
      answers.set(key, fetched.get(key)?.stamp === stamp ? fetched.get(key) : { ...unpackContent(await ask(route, query)), stamp });
    } catch (error) {
      errors.push(error);
      if (fetched.has(key)) answers.set(key, fetched.get(key));
    }
  }));
  return [answers, errors[0]];
}

/** Returns the words that tell a track from the others. */
function nameOf(owner, keys = ["run", "attempt", "optimizer", "rank"]) {
  const varies = (key) => (key === "run" ? data.runs.length > 1 : data.tracks.some((other) => other.run === owner.run && other[key] !== owner[key]));
  return keys.filter(varies).map((key) => (key === "run" ? data.runs[owner.run].name : `${key} ${owner[key]}`)).join(", ");
}

// Each measure's title, and what it means.
const MEASURES = {
  loss: ["Loss"], lr: ["Learning rate"], grad_norm: ["Gradient norm"], grad_norm_before_clip: ["Gradient norm before clipping"],
  loss_scale: ["Loss scale"], duration_s: ["Seconds a step"], data_wait_s: ["Seconds waiting for data"], device_s: ["Seconds on the device"],
  compute_s: ["Seconds to the last gradient"], host_memory_bytes: ["Host memory"], device_memory_bytes: ["Device memory"],
  update_ratio: ["Update ratio", "How much one step changes a tensor, as a share of its size. Near 0.001 is usual for a weight matrix that trains from scratch."],
  grad: ["Gradient RMS", "The size of a typical element of the gradient. If it falls steeply towards the first layers, the gradient vanishes on its way back."],
  exp_avg: ["m RMS", "Adam's first moment, a running mean of the gradient. It is far below the gradient where batches disagree."],
  exp_avg_sq: ["v RMS", "Adam's second moment, a running mean of the squared gradient. After a spike it stays high, and damps the updates."],
  momentum_buffer: ["Momentum RMS", "The optimizer's running sum of gradients."],
  param_post: ["Weight RMS", "The size of a typical weight after the step. Growth that never slows can mean too little weight decay."],
  output: ["Output RMS", "The size of a typical activation that a module returns. Steep growth with depth or time comes before an overflow."],
  grad_output: ["Output's gradient RMS", "The size of the gradient that reaches a module from the layers after it."],
  local_grad: ["Local gradient RMS", "This rank's own gradient, before it is averaged with the other ranks'."],
  dead: ["Share of dead units", "The share of a module's units that gave 0 for the whole batch. Those pass no gradient back."],
  max_logit: ["Largest attention logit", "The highest attention score before the softmax. When it grows past about 100, training often turns unstable."],
  buffer: ["Buffer RMS", "The size of a typical element of a buffer, such as a batch norm's running variance."],
};
const titleOf = (key) => MEASURES[key][0].replace("RMS", data.runs[track().run].measure);
