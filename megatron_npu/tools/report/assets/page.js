// The page around the charts: verdicts, the table of runs, the controls and the events.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const loadLine = lineLoader(data.arrays);
const LADDER = [1e-5, 1e-4, 1e-3, 1e-2, 1e-1];
const MOST_EVENT_ROWS = 300, MOST_TOOLTIP_EVENTS = 3;
const allSteps = data.steps[0] < data.steps[1] ? data.steps : [data.steps[0] - 1, data.steps[1] + 1];
const events = data.runs
  .flatMap((run, place) => run.events.map(([step, kind, message]) => ({ run: place, step, kind, message })))
  .sort((a, b) => a.step - b.step);
const charts = [];
let differences = [], isDrawDue = false;

const view = {
  from: allSteps[0],
  to: allSteps[1],
  window: 0,
  isLog: false,
  fitsSpikes: false,
  tolerance: data.tolerance,
  partings: [],
  hiddenRuns: new Set(),
  hiddenKinds: new Set(),

  shownEvents(from = view.from, to = view.to) {
    const isShown = ({ run, kind }) => !view.hiddenRuns.has(run) && !view.hiddenKinds.has(kind);
    return events.filter((event) => event.step >= from && event.step <= to && isShown(event));
  },

  zoom(a, b) {
    const from = Math.max(Math.floor(Math.min(a, b)), allSteps[0]), to = Math.min(Math.ceil(Math.max(a, b)), allSteps[1]);
    if (from < to) Object.assign(view, { from, to });
    redrawSoon();
  },

  hover(chart, step = null, pointer = null) {
    for (const each of charts) each.showCursor(step);
    byId("tooltip").hidden = !chart;
    if (chart) showTooltip(chart, step, pointer);
  },
};

function swatch(run) {
  const node = element("span", "swatch");
  node.style.background = `var(${colourName(run)})`;
  return node;
}

function button(action, ...children) {
  const node = element("button", "", ...children);
  node.type = "button";
  node.addEventListener("click", action);
  return node;
}

/** A button that puts `member` into a set of hidden things, or takes it out. */
function toggle(hidden, member, ...children) {
  const node = button(() => {
    if (!hidden.delete(member)) hidden.add(member);
    node.setAttribute("aria-pressed", !hidden.has(member));
    redrawSoon();
  }, ...children);
  node.setAttribute("aria-pressed", true);
  return node;
}

function fill(node, children) {
  node.textContent = "";
  node.append(...children);
}

/** Shows some fifty logged steps on each side of a step. */
function zoomAround(step) {
  const gaps = (charts[0]?.lines ?? []).map(({ steps }) => (steps[steps.length - 1] - steps[0]) / steps.length);
  const reach = 50 * Math.ceil(Math.max(1, ...gaps));
  view.zoom(step - reach, step + reach);
  charts[0]?.node.scrollIntoView({ block: "center" });
}

function showTooltip(chart, step, pointer) {
  const tooltip = byId("tooltip"), x = chart.x(step);
  const rowsOf = (source, suffix) => source.pointsAt(step).map((point) => {
    const label = data.runs[point.run].label + suffix + (point.step === step ? "" : `, at ${point.step}`);
    return element("div", "row", swatch(point.run), label, element("b", "", point.text));
  });
  // The losses and their difference are read together.
  const sources = chart.isMain || chart.isDifference ? charts.filter((each) => each.isMain || each.isDifference) : [chart];
  const rows = sources.flatMap((source) => rowsOf(source, source.isDifference ? " (difference)" : ""));
  const near = view.shownEvents(chart.stepAt(x - 4), chart.stepAt(x + 4));
  near.sort((a, b) => Math.abs(a.step - step) - Math.abs(b.step - step));
  const notes = near.slice(0, MOST_TOOLTIP_EVENTS).map(({ run, step: at, kind, message }) => {
    const text = message.length > 200 ? `${message.slice(0, 200)}…` : message;
    return element("p", "muted", swatch(run), `${kind} at ${at}: ${text}`);
  });
  fill(tooltip, [element("b", "", `Step ${step}`), ...rows, ...notes]);
  const beside = (at, size, room) => Math.max(0, at + 16 + size < room ? at + 16 : at - 16 - size);
  const left = beside(pointer.clientX, tooltip.offsetWidth, document.documentElement.clientWidth);
  tooltip.style.transform = `translate(${left}px, ${beside(pointer.clientY, tooltip.offsetHeight, innerHeight)}px)`;
}

function verdict({ run, steps, values }) {
  const [first, other] = [data.runs[0].label, data.runs[run].label], limit = formatPercent(view.tolerance, 6);
  const { first: at, count } = parting(values, view.tolerance), total = steps.length;
  const head = element("div", "head"), card = element("div", "card verdict", head);
  const sentences = [...data.comparisons[run - 1].sentences];
  if (!steps.length) {
    head.append(element("h2", "", `${other} cannot be compared with ${first}`));
    sentences.unshift("They have no loss for the same steps.");
  } else if (at < 0) {
    card.classList.add("agrees");
    head.append(element("h2", "", `${other} stays within ${limit} of ${first} at all ${total} steps compared`));
  } else {
    const how = `its loss is ${formatPercent(Math.abs(values[at]))} ${values[at] > 0 ? "higher" : "lower"}`;
    card.classList.add("parts");
    head.append(element("h2", "", `${other} parts from ${first} at step ${steps[at]}`));
    head.append(button(() => zoomAround(steps[at]), "Zoom to it"));
    sentences.unshift(
      `There, ${Number.isFinite(values[at]) ? how : "one loss is 0 or not finite"}.`,
      `${count} of ${total} steps are beyond the tolerance of ${limit}.`,
    );
    view.partings.push({ run, step: steps[at] });
  }
  card.append(element("p", "", sentences.join(" ")));
  const rungs = LADDER.map((share) => {
    const place = values.findIndex((value) => Math.abs(value) > share);
    const text = `${formatPercent(share)}: ${place < 0 ? "none" : steps[place]}`;
    return button(() => setTolerance(share), text);
  });
  if (values.some(Boolean)) card.append(element("div", "ladder muted", "First step beyond", ...rungs));
  return card;
}

function showVerdicts() {
  view.partings = [];
  fill(byId("verdicts"), differences.map(verdict));
  redrawSoon();
}

function setTolerance(share) {
  view.tolerance = share;
  byId("tolerance").value = Number((100 * share).toPrecision(10));
  showVerdicts();
}

function showRuns() {
  const widestFirst = data.runs.map((run) => Object.keys(run.figures)).sort((a, b) => b.length - a.length);
  const names = [...new Set(widestFirst.flat())];
  const rows = data.runs.map(({ label, path, figures, notes }, run) => {
    const name = element("td", "text wraps", swatch(run), element("b", "", label));
    if (path !== label) name.append(element("span", "muted", path));
    name.append(...notes.map((note) => element("p", "warning", note)));
    return element("tr", "", name, ...names.map((key) => element("td", "", figures[key] ?? "–")));
  });
  const head = element("tr", "", element("th", "text", "run"), ...names.map((name) => element("th", "", name)));
  fill(byId("runs"), [head, ...rows]);
  fill(byId("legend"), data.runs.map(({ label }, run) => toggle(view.hiddenRuns, run, swatch(run), label)));
}

function showEventKinds() {
  const counts = new Map();
  for (const { kind } of events) counts.set(kind, (counts.get(kind) ?? 0) + 1);
  fill(byId("kinds"), [...counts].map(([kind, count]) => toggle(view.hiddenKinds, kind, `${kind} ${count}`)));
}

function showEvents() {
  const shown = view.shownEvents();
  const rows = shown.slice(0, MOST_EVENT_ROWS).map(({ run, step, kind, message }) => {
    const place = element("td", "", button(() => zoomAround(step), step));
    const name = element("td", "text", swatch(run), data.runs[run].label);
    return element("tr", "", place, name, element("td", "text", kind), element("td", "text wraps", message));
  });
  fill(byId("event-rows"), rows);
  const rest = `${rows.length} of ${events.length} events are listed. Zoom or filter to see others.`;
  byId("event-count").textContent = !events.length ? "No events." : rows.length < events.length ? rest : "";
}

function redraw() {
  isDrawDue = false;
  [byId("from").value, byId("to").value] = [view.from, view.to];
  byId("tooltip").hidden = true;
  for (const chart of charts) if (chart.node.closest("details").open) chart.draw();
  showEvents();
}

function redrawSoon() {
  if (!isDrawDue) requestAnimationFrame(redraw);
  isDrawDue = true;
}

async function chartsOf(panel) {
  const made = [new Chart(view, panel.title, await Promise.all(panel.lines.map(loadLine)), { isMain: panel.isMain })];
  if (panel.isMain && differences.some((line) => line.steps.length)) {
    made.push(new Chart(view, `Difference in loss from ${data.runs[0].label}`, differences, { isDifference: true }));
  }
  return made;
}

/** A closed section is unpacked when it is first opened. */
async function showSection({ title, isOpen, panels }, place) {
  const grid = element("div", "panels"), node = element("details", "", element("summary", "", title), grid);
  byId("sections").append(node);
  node.open = isOpen || place === 0;
  if (!node.open) await new Promise((resolve) => node.addEventListener("toggle", resolve, { once: true }));
  const made = (await Promise.all(panels.map(chartsOf))).flat();
  grid.append(...made.map((chart) => chart.node));
  if (place === 0) charts.unshift(...made);
  else charts.push(...made);
  node.addEventListener("toggle", redrawSoon);
  redrawSoon();
}

function readControls() {
  // The slider goes from no smoothing to a window of a twentieth of the steps, by equal factors.
  const widest = Math.max((allSteps[1] - allSteps[0]) / 20, 20), position = byId("smoothing").value / 100;
  view.window = position ? Number(Math.round(2 * (widest / 2) ** position).toPrecision(2)) : 0;
  byId("window").textContent = view.window ? `${view.window} steps` : "off";
  [view.isLog, view.fitsSpikes] = [byId("log").checked, byId("spikes").checked];
  redrawSoon();
}

function listenToControls() {
  const on = (id, type, action) => byId(id).addEventListener(type, action);
  for (const id of ["smoothing", "log", "spikes"]) on(id, "input", readControls);
  for (const id of ["from", "to"]) on(id, "change", () => view.zoom(byId("from").valueAsNumber, byId("to").valueAsNumber));
  on("reset", "click", () => view.zoom(...allSteps));
  on("controls", "submit", (event) => event.preventDefault());
  on("tolerance", "input", () => {
    if (!(byId("tolerance").valueAsNumber >= 0)) return;
    view.tolerance = byId("tolerance").valueAsNumber / 100;
    showVerdicts();
  });
  const prefersDark = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
  const setDark = (isDark) => {
    root.classList.toggle("dark", isDark);
    redrawSoon();
  };
  setDark(prefersDark.matches);
  prefersDark.addEventListener("change", () => setDark(prefersDark.matches));
  on("theme", "click", () => setDark(!root.classList.contains("dark")));
  addEventListener("resize", redrawSoon);
  addEventListener("scroll", () => view.hover(null));
}

async function start() {
  document.title = `${data.runs.map((run) => run.label).join(", ")}: training report`;
  listenToControls();
  differences = await Promise.all(data.comparisons.map(({ line }) => loadLine(line)));
  byId("tolerance-field").hidden = !differences.length;
  showRuns();
  showEventKinds();
  await Promise.all(data.sections.map(showSection).filter((_, place) => data.sections[place].isOpen || place === 0));
  byId("summary").hidden = true;
  document.querySelector("main").hidden = false;
  readControls();
  setTolerance(data.tolerance);
  redraw();
  performance.mark("drawn");
}

start();
