"use strict";
// Arithmetic on lines. A line is {run, steps, values}, with rising steps. Nothing here touches the document.

/** Reads an array that `_Arrays` in page.py packed. */
async function unpack([width, text]) {
  const letters = atob(text), packed = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) packed[i] = letters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = planes.length / width, bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < width; plane++) {
    for (let i = 0; i < count; i++) bytes[i * width + plane] = planes[plane * count + i];
  }
  return width === 8 ? new Float64Array(bytes.buffer) : new Float32Array(bytes.buffer);
}

/** A function that loads lines from the page's arrays, and unpacks each array once. */
function lineLoader(arrays) {
  const once = (make) => {
    const made = new Map();
    return (place) => made.get(place) ?? made.set(place, make(place)).get(place);
  };
  const valuesAt = once((place) => unpack(arrays[place]));
  const stepsAt = once(async (place) => {
    const steps = await unpack(arrays[place]);
    for (let i = 1; i < steps.length; i++) steps[i] += steps[i - 1];
    return steps;
  });
  return async ({ run, gaps, values }) => {
    const [steps, numbers] = await Promise.all([stepsAt(gaps), valuesAt(values)]);
    return { run, steps, values: numbers };
  };
}

/** The index of the first step that is not below `step`. */
function lowerBound(steps, step) {
  let low = 0, high = steps.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The indices [start, end) of the steps from `from` to `to`. */
function indicesWithin(steps, from, to) {
  return [lowerBound(steps, from), lowerBound(steps, Math.floor(to) + 1)];
}

function nearestIndex(steps, step) {
  const after = Math.min(lowerBound(steps, step), steps.length - 1);
  return after > 0 && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

/** The index of the first difference that is beyond the tolerance, or -1; and how many are. */
function parting(differences, tolerance) {
  let first = -1, count = 0;
  for (let i = differences.length - 1; i >= 0; i--) {
    if (Math.abs(differences[i]) > tolerance) {
      first = i;
      count++;
    }
  }
  return { first, count };
}

/** A log scale suits a line with a few zeros, such as a warm-up's first rate, but not a count that is often 0. */
function isMostlyPositive({ steps, values }, from, to) {
  const [start, end] = indicesWithin(steps, from, to);
  let others = 0;
  for (let i = start; i < end; i++) others += values[i] <= 0;
  return others <= (end - start) / 10;
}

/** The lowest and highest value to show between two steps, or null. Rare values far from the rest may be left out. */
function valueRange(line, from, to, { isLog, fitsSpikes }) {
  const { values } = line, [start, end] = indicesWithin(line.steps, from, to);
  let floor = isLog ? Number.MIN_VALUE : -Number.MAX_VALUE, ceiling = Number.MAX_VALUE;
  if (!fitsSpikes) {
    const sample = [], stride = Math.max(1, Math.floor((end - start) / 2000));
    for (let i = start; i < end; i += stride) {
      if (values[i] >= floor && values[i] <= ceiling) sample.push(isLog ? Math.log(values[i]) : values[i]);
    }
    const sorted = Float64Array.from(sample).sort(), rare = Math.ceil(sorted.length * 0.005);
    const low = sorted[rare], high = sorted[sorted.length - 1 - rare], reach = 2 * (high - low);
    if (sorted.length >= 10 && reach > 0) {
      [floor, ceiling] = [low - reach, high + reach].map((edge) => (isLog ? Math.exp(edge) : edge));
    }
  }
  let lowest = Infinity, highest = -Infinity;
  for (let i = start; i < end; i++) {
    const value = values[i];
    if (!(value >= floor && value <= ceiling)) continue;
    if (value < lowest) lowest = value;
    if (value > highest) highest = value;
  }
  return lowest <= highest ? [lowest, highest] : null;
}

/**
 * What to draw of a line: one point for each of `columns` equal parts of the steps that holds any, and one more on each
 * side. A point has the lowest and the highest value of its part, and their mean, or that of a window of steps around it.
 * A value beyond `bounds` counts as the bound in a mean, so that one huge spike does not lift a long window.
 */
function pointsToDraw(line, from, to, columns, window, bounds) {
  const { steps, values } = line;
  const columnOf = (step) => (step === to ? columns - 1 : Math.floor(((step - from) * columns) / (to - from)));
  let [start, end] = indicesWithin(steps, from, to);
  [start, end] = [Math.max(start - 1, 0), Math.min(end + 1, steps.length)];
  const [first, last] = indicesWithin(steps, steps[start] - window / 2, steps[end - 1] + window / 2);
  const sums = new Float64Array(last - first + 1), counts = new Uint32Array(last - first + 1);
  for (let i = first; i < last; i++) {
    const isFinite = Number.isFinite(values[i]);
    sums[i - first + 1] = sums[i - first] + (isFinite ? Math.min(Math.max(values[i], bounds[0]), bounds[1]) : 0);
    counts[i - first + 1] = counts[i - first] + isFinite;
  }
  const points = [];
  for (let i = start; i < end; ) {
    const begin = i, column = columnOf(steps[i]);
    let low = Infinity, high = -Infinity, hasNonFinite = false;
    for (; i < end && columnOf(steps[i]) === column; i++) {
      if (!Number.isFinite(values[i])) hasNonFinite = true;
      else [low, high] = [Math.min(low, values[i]), Math.max(high, values[i])];
    }
    const step = (steps[begin] + steps[i - 1]) / 2;
    // The window narrows towards the ends of the run. A one-sided one would bend a falling curve there.
    const reach = Math.min(window / 2, step - steps[0], steps[steps.length - 1] - step);
    const [left, right] = indicesWithin(steps, step - reach, step + reach);
    const a = Math.min(left, begin) - first, b = Math.max(right, i) - first;
    const mean = low <= high ? (sums[b] - sums[a]) / (counts[b] - counts[a]) : NaN;
    points.push({ step, low, high, mean, hasNonFinite });
  }
  return points;
}

/** About `count` round numbers from `low` to `high`, at least `least` apart. */
function linearTicks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.85);
  const first = Math.ceil(low / gap), length = Math.floor(high / gap) - first + 1;
  return Array.from({ length: length || 0 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

function logTicks(low, high, count) {
  const decades = Math.log10(high) - Math.log10(low);
  if (decades < 0.7) return linearTicks(low, high, count);
  const factors = decades * 3 <= count + 2 ? [1, 2, 5] : [1], stride = Math.ceil(decades / count), ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += stride) {
    ticks.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

function formatNumber(value, digits = 7) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  if (size === 0) return "0";
  if (size < 1e-3 || size >= 1e12) return rounded.toExponential();
  return (Number.isInteger(value) ? value : rounded).toLocaleString("en-US", { maximumSignificantDigits: 12 });
}

function formatPercent(share, digits = 3) {
  return Number.isFinite(share) ? `${formatNumber(100 * share, digits)}%` : "not finite";
}
