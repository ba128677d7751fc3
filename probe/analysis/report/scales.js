// Numbers, ticks and colours.
const PALETTE = ["#3478d6", "#e8820c", "#2a9d5c", "#9b62d1", "#14a3b8", "#d1549a", "#9a9424", "#7d8898", "#a8683a", "#5b5fe0"];
const RED = "#e5384d";
const colourAt = (index) => PALETTE[index] ?? `hsl(${Math.round(index * 137.5) % 360}, 55%, 52%)`;
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const extentOf = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return values.length ? (sorted[(values.length - 1) >> 1] + sorted[values.length >> 1]) / 2 : undefined;
}

/** Returns a number with at most that many significant digits, and an exponent only if it is very small or large. */
function figure(value, digits = 7) {
  if (!Number.isFinite(value)) return "NaN or Inf";
  const rounded = Number(value.toPrecision(digits));
  const isPlain = !rounded || (Math.abs(rounded) >= 0.001 && Math.abs(rounded) < 1e6);
  return (isPlain ? rounded.toLocaleString("en", { maximumFractionDigits: 12 }) : rounded.toExponential().replace("e+", "e"));
}

/** Returns at most `most` round numbers between `low` and `high`, evenly spaced. */
function roundNumbers(low, high, most, leastStride = 0) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / most));
  const count = (stride) => Math.floor(high / stride) - Math.ceil(low / stride) + 1;
  const stride = Math.max([1, 2, 5, 10, 20].map((times) => times * unit).find((candidate) => count(candidate) <= most), leastStride);
  return Array.from({ length: count(stride) }, (_, at) => Number(((Math.ceil(low / stride) + at) * stride).toPrecision(12)) || 0);
}

/** Returns the ticks of an axis, all written the same way. */
function ticksOf(tickvals, isEven) {
  const sizes = tickvals.filter(Boolean).map(Math.abs);
  const needsExponent = Math.max(...sizes) >= 1e6 || Math.min(...sizes) < (isEven ? 0.0002 : 0.001);
  const digitsOf = (text) => text.split("e")[0].split(".")[1]?.length ?? 0;
  const texts = tickvals.map((value) => (needsExponent ? value.toExponential() : value.toLocaleString("en", { maximumFractionDigits: 12 })));
  const digits = isEven ? Math.max(0, ...texts.map(digitsOf)) : undefined;
  const written = (value) => (needsExponent ? value.toExponential(digits) : value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits ?? 12 }));
  return { tickvals, ticktext: tickvals.map((value) => (!value && needsExponent ? "0" : written(value).replace("e+", "e"))) };
}

function logTicks(low, high, most) {
  const decades = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, at) => Math.floor(low) + at);
  const inRange = (multiples) => decades.flatMap((decade) => multiples.map((times) => Number(`${times}e${decade}`))).filter((value) => value >= 10 ** low && value <= 10 ** high);
  const values = [[1, 2, 5], [1, 3], [1]].map(inRange).find((candidates) => candidates.length <= most)
    ?? roundNumbers(low, high, most, 1).map((decade) => Number(`1e${decade}`));
  return values.length > 1 ? ticksOf(values, false) : ticksOf(roundNumbers(10 ** low, 10 ** high, most).filter((value) => value > 0), true);
}

const wantsLog = (values) => values.length > 0 && values.every((value) => value > 0) && extentOf(values)[1] > 30 * extentOf(values)[0];

/** Returns an axis for the values. It is never so narrow that rounding looks like change. */
function valueAxis(values, isLog, most) {
  const [low, high] = extentOf(isLog ? values.filter((value) => value > 0).map(Math.log10) : values);
  const least = isLog ? (high === low ? 0.5 : 0.0005) : (high === low ? 0.5 : 0.001) * Math.abs(high);
  const half = Math.max(0.56 * (high - low), least) || 1;
  const range = [(low + high) / 2 - half, (low + high) / 2 + half];
  return { type: isLog ? "log" : "linear", range, ...(isLog ? logTicks(...range, most) : ticksOf(roundNumbers(...range, most), true)) };
}

/** Returns an axis of whole steps, with as many ticks as have room in that width and none that the edge would cut. */
function stepAxis([first, last], width) {
  const [range, label] = [[first - 0.5, last + 0.5], 7 * whole(last).length];
  const spare = ((range[1] - range[0]) * Math.max(label / 2 - 10, 0)) / width;
  const tickvals = roundNumbers(range[0], range[1] - spare, Math.max(Math.min(Math.floor(width / (label + 26)), 10), 1), 1);
  return { range, tickvals, ticktext: tickvals.map(whole) };
}

/** Returns a debiased exponential moving average, which passes over NaN and Inf. */
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (!Number.isFinite(value)) return null;
    [sum, total] = [weight * sum + value, weight * total + 1];
    return sum / total;
  });
}
