// One lift over time, with its interval as a band. A number is null while it cannot be said.

import { el, when } from "./dom.js";

const [WIDTH, HEIGHT] = [300, 150];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, 294, 8, 130];

const percent = (lift, digits = 1) =>
  lift.toLocaleString("en", { style: "percent", signDisplay: "exceptZero", minimumFractionDigits: digits, maximumFractionDigits: digits });

function range({ low, high }) {
  if (low === null) return "no interval yet";
  return high === null ? `${percent(low)} or more` : `${percent(low)} to ${percent(high)}`;
}

export function inWords(interval) {
  if (interval.estimate === null) return interval.low === null ? "not known yet" : range(interval);
  return `${percent(interval.estimate)} (${range(interval)})`;
}

/** Round lifts from the foot of the axis to its top. The first intervals are very wide, so they may run off it. */
function ticksFor(points) {
  const later = points.slice(Math.floor((2 * points.length) / 3));
  const lifts = [-0.01, 0.01, ...later.flatMap(({ estimate, low, high }) => [estimate ?? 0, low ?? 0, high ?? 0])];
  const [least, most] = [Math.max(-1, 1.2 * Math.min(...lifts)), 1.2 * Math.max(...lifts)];
  const unit = 10 ** Math.floor(Math.log10((most - least) / 4));
  const step = unit * [1, 2, 5, 10].find((times) => times * unit >= (most - least) / 4);
  const [first, last] = [Math.floor(least / step), Math.ceil(most / step)];
  return Array.from({ length: last - first + 1 }, (_, place) => Math.max(-1, (first + place) * step));
}

/** The unbroken stretches of points whose `part` is known. */
function stretches(points, part) {
  const found = [[]];
  for (const point of points) {
    if (point[part] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

/** `points` are intervals, each with its `time`, oldest first. */
export function plot(title, started, points) {
  const [latest, ticks] = [points.at(-1), ticksFor(points)];
  const [foot, top, start] = [ticks[0], ticks.at(-1), Date.parse(started)];
  const span = Math.max(1, Date.parse(latest.time) - start);
  const x = ({ time }) => ((RIGHT - LEFT) * (Date.parse(time) - start)) / span;
  const y = (lift) => ((BOTTOM - TOP) * (top - (lift ?? top))) / (top - foot); // A bound that is missing is infinite.
  const along = (stretch, part) => stretch.map((point) => `${x(point).toFixed(1)},${y(point[part]).toFixed(1)}`);
  const band = (stretch) => [...along(stretch, "high"), ...along(stretch, "low").reverse()].join(" ");
  const grid = (tick) => [
    el(tick === 0 ? "line.zero" : "line", { x1: LEFT, x2: RIGHT, y1: TOP + y(tick), y2: TOP + y(tick) }),
    // A step may be cut short at -100%, and its label would then touch the next.
    (tick === 0 || Math.abs(y(tick) - y(0)) > 12) &&
      el("text", { x: LEFT - 5, y: TOP + y(tick) + 4, "text-anchor": "end" }, percent(tick, 0)),
  ];
  const tone = latest.low > 0 ? "good" : latest.high < 0 ? "bad" : "";
  const drawing = el(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} over time. The table below has the numbers.` },
    ticks.flatMap(grid),
    el(
      "svg", // An inner one cuts off what runs past the axis.
      { x: LEFT, y: TOP, width: WIDTH - LEFT, height: BOTTOM - TOP },
      stretches(points, "low").map((stretch) => el("polygon", { points: band(stretch) })),
      stretches(points, "estimate").map((stretch) => el("polyline", { points: along(stretch, "estimate").join(" ") })),
      latest.estimate !== null && el("circle", { cx: x(latest), cy: y(latest.estimate), r: 3 }),
    ),
    el("text", { x: LEFT, y: HEIGHT - 4 }, when(started)),
    el("text", { x: RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, when(latest.time)),
  );
  return el(`figure.${tone}`, {}, el("figcaption", {}, el("span.muted", {}, title), el("strong", {}, inWords(latest))), drawing);
}
