// From steps and values to pixels. A failing run's values span all of fp32, which uPlot 1.6 cannot draw:
// it leaves an axis up to 3e38 without labels, and a log axis down to 1e-30 crashes the tab.

function linearScale(low, high, from, to) {
  const scale = (value) => from + ((value - low) / (high - low)) * (to - from);
  scale.invert = (pixel) => low + ((pixel - from) / (to - from)) * (high - low);
  scale.ticks = (count) => roundTicks(low, high, count);
  return scale;
}

function logScale(low, high, from, to) {
  const inner = linearScale(Math.log10(low), Math.log10(high), from, to);
  const scale = (value) => (value > 0 ? inner(Math.log10(value)) : from);
  scale.ticks = (count) => {
    if (high / low < 10) return roundTicks(low, high, count);
    if (high / low > 300) return inner.ticks(count + 1).filter(Number.isInteger).map((power) => 10 ** power);
    const first = 10 ** Math.floor(Math.log10(low));
    return [1, 3, 10, 30, 100, 300, 1000].map((times) => times * first).filter((v) => low <= v && v <= high);
  };
  return scale;
}

function roundTicks(low, high, count) {
  const rough = high / count - low / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((times) => times * power * 1.4 >= rough) ?? 10);
  const first = Math.ceil(low / gap);
  return Array.from({ length: 2 * count }, (_, n) => (first + n) * gap).filter((tick) => tick <= high);
}

function valueScale(values, logarithmic, from, to) {
  const [low, high] = extent(values.filter((value) => Number.isFinite(value) && (!logarithmic || value > 0)));
  if (low > high) return linearScale(0, 1, from, to);
  if (logarithmic) return logScale(low / 1.1, high * 1.1, from, to);
  const margin = (high - low || Math.abs(high) || 1) * 0.05;
  return linearScale(low - margin, high + margin, from, to);
}

// A linear axis would flatten most of the curve under its largest values.
function wantsLogScale(values) {
  const positive = values.filter((value) => value > 0 && value < Infinity).sort((a, b) => a - b);
  return positive.at(-1) > 30 * positive[positive.length >> 2] && !values.some((value) => value < 0);
}

function extent(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

function nearestIndex(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}
