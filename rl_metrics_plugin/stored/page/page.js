"use strict";

// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#444444"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const TONES = { error: "#b91c1c", warning: "#92400e", info: "#6b7280" };
const GRID_POINTS = 300;
const FLATTENING = 50;
const MOST_IN_LEGEND = 12;
const MARGINS = { l: 55, r: 25, t: 24, b: 45 };
const PIXELS_PER_LETTER = 8;
const PRINTED_SIZE = { width: 330, height: 240 };

const { environments, runs } = JSON.parse(document.getElementById("data").textContent);
const charts = [...document.querySelectorAll(".chart")];
const chartsInView = new Set();
const upToDate = new Set();
let isPrinting = false;

// ---- Curves

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const numbers = Array.from(new Float32Array(bytes.buffer));
  return { x: numbers.slice(0, numbers.length / 2), y: numbers.slice(numbers.length / 2) };
}

/** Return the curve's value at `x`, in a straight line between its points, or NaN outside them. */
function valueAt(curve, x) {
  const after = curve.x.findIndex((each) => each >= x);
  if (after < 0 || x < curve.x[0]) return NaN;
  if (curve.x[after] === x) return curve.y[after];
  const share = (x - curve.x[after - 1]) / (curve.x[after] - curve.x[after - 1]);
  return curve.y[after - 1] + share * (curve.y[after] - curve.y[after - 1]);
}

/** Return a run's curve with the place at which its NaN began, or null if it has no such curve. */
function curveOf(run, metric, inSeconds) {
  if (!Object.hasOwn(run.curves, metric) || (inSeconds && !run.clock)) return null;
  const curve = { ...unpack(run.curves[metric]), nanAt: run.nanStep };
  if (!inSeconds) return curve;
  const clock = unpack(run.clock);
  const secondsAt = (step) => valueAt(clock, Math.min(Math.max(step, clock.x[0]), clock.x.at(-1)));
  return { x: curve.x.map(secondsAt), y: curve.y, nanAt: run.nanStep === null ? null : secondsAt(run.nanStep) };
}

/** Return a grid, and on it the mean, the lowest and the highest of the curves that cover it. */
function band(curves) {
  let x = [...new Set(curves.flatMap((curve) => curve.x))].sort((a, b) => a - b);
  if (x.length > GRID_POINTS) {
    const [first, last] = [x[0], x.at(-1)];
    x = Array.from({ length: GRID_POINTS }, (_, n) => first + ((last - first) * n) / (GRID_POINTS - 1));
  }
  // Seeds begin and end a few steps apart, which should make no jump in their mean.
  const slack = (x.at(-1) - x[0]) / 100;
  const nearValue = (curve, at) => {
    const within = Math.min(Math.max(at, curve.x[0]), curve.x.at(-1));
    return Math.abs(within - at) <= slack ? valueAt(curve, within) : NaN;
  };
  const seeds = x.map((at) => curves.map((curve) => nearValue(curve, at)).filter(Number.isFinite));
  const over = (reduce) => seeds.map((values) => (values.length ? reduce(values) : NaN));
  const mean = over((values) => values.reduce((a, b) => a + b) / values.length);
  const low = over((values) => Math.min(...values));
  const high = over((values) => Math.max(...values));
  for (const curve of curves) {
    // A spike between two points of the grid stays in the band.
    curve.y.forEach((value, n) => {
      const nearest = x.findIndex((at) => at >= curve.x[n]);
      if (!Number.isFinite(value) || nearest < 0) return;
      low[nearest] = Math.min(low[nearest], value);
      high[nearest] = Math.max(high[nearest], value);
    });
  }
  return { x, mean, low, high };
}

// ---- Traces

/** plotly reads names as HTML. */
function asText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function line(name, x, y, colour, more = {}) {
  const isWhole = x.length > 2 && y.every(Number.isFinite);
  return {
    name: asText(name),
    x,
    y: y.map((value) => (Number.isFinite(value) ? value : null)),
    mode: isWhole ? "lines" : "lines+markers",
    line: { color: colour },
    marker: { size: x.length > 2 ? 3 : 7 },
    hoverlabel: { namelength: 60 },
    ...more,
  };
}

function randomLine(value, traces) {
  if (value == null || !traces.length) return [];
  const end = Math.max(...traces.map((trace) => trace.x.at(-1)));
  return [line("random policy", [0, end], [value, value], TONES.info, { mode: "lines", line: { color: TONES.info, dash: "dash" } })];
}

/** Return a cross on the curve where its run's NaN began, at the last finite value up to there. */
function nanCross(run, curve) {
  const firstBad = curve.y.findIndex((value) => !Number.isFinite(value));
  const at = curve.nanAt ?? curve.x[firstBad];
  const lastFinite = curve.y.findLast((value, n) => Number.isFinite(value) && curve.x[n] <= at);
  const y = [valueAt(curve, at), lastFinite, ...curve.y].find(Number.isFinite);
  if (at === undefined || y === undefined) return [];
  const marker = { symbol: "x", size: 11, color: TONES.error };
  const name = asText(`NaN in ${run.name}`);
  return [{ name, x: [at], y: [y], mode: "markers", marker, showlegend: false, hoverinfo: "x+name", hoverlabel: { namelength: 60 } }];
}

/** Overlay one metric for an environment's runs that are not hidden, by config or by run. */
function overlay({ environment, metric, inSeconds, byRun }) {
  const { groups, random } = environments[environment];
  const traces = [];
  const crosses = [];
  groups.forEach((group, place) => {
    const colour = COLOURS[place % COLOURS.length];
    const shown = group.runs
      .map((id) => ({ id, run: runs[id], curve: curveOf(runs[id], metric, inSeconds) }))
      .filter(({ run, curve }) => curve && !run.isHidden);
    crosses.push(...shown.flatMap(({ run, curve }) => nanCross(run, curve)));
    if (byRun || shown.length === 1) {
      for (const { id, run, curve } of shown) {
        const name = byRun || group.runs.length > 1 ? run.name : group.name;
        const dash = byRun ? DASHES[group.runs.indexOf(id) % DASHES.length] : "solid";
        traces.push(line(name, curve.x, curve.y, colour, { meta: [id], line: { color: colour, dash } }));
      }
    } else if (shown.length) {
      const { x, mean, low, high } = band(shown.map(({ curve }) => curve));
      const edge = { showlegend: false, hoverinfo: "skip", mode: "lines", line: { width: 0 } };
      traces.push(
        line(group.name, x, low, colour, edge),
        line(group.name, x, high, colour, { ...edge, fill: "tonexty", fillcolor: `${colour}30` }),
        line(group.name, x, mean, colour, { meta: group.runs }),
      );
    }
  });
  return [...traces, ...randomLine(random[metric], traces), ...crosses];
}

/** Return a run's own curves, and a mark where each of its findings and each first NaN begins. */
function ofOneRun({ run: id, lines }) {
  const run = runs[id];
  const traces = [];
  const marks = [...run.marks];
  Object.entries(lines).forEach(([metric, label], place) => {
    const curve = curveOf(run, metric);
    traces.push(line(label, curve.x, curve.y, COLOURS[place % COLOURS.length]));
    const firstBad = curve.y.findIndex((value) => !Number.isFinite(value));
    if (firstBad >= 0) {
      const value = Number.isNaN(curve.y[firstBad]) ? "NaN" : "inf";
      marks.push({ step: curve.x[firstBad], label: value, name: `${value} in ${label}`, severity: "error" });
    }
  });
  return { traces: [...traces, ...randomLine(run.random[Object.keys(lines)[0]], traces)], marks };
}

/** Return the range of the sound runs if one that has blown up would flatten them, or else nothing. */
function rangeOfSoundRuns(traces) {
  const finiteOf = (some) => some.flatMap((trace) => trace.y).filter(Number.isFinite);
  const extremesOf = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const isSound = (trace) => trace.meta?.every((id) => runs[id].isHidden || runs[id].nanStep === null);
  const sound = finiteOf(traces.filter(isSound));
  if (!sound.length) return undefined;
  const [low, high] = extremesOf(sound);
  const [lowest, highest] = extremesOf(finiteOf(traces.filter((trace) => trace.meta)));
  const span = high - low;
  return span && highest - lowest > FLATTENING * span ? [low - span / 4, high + span / 2] : undefined;
}

// ---- Marks

/** Draw a line at each mark. Labels that would touch are joined into one. */
function layoutOfMarks(marks, [first, last], width) {
  const pixelOf = (step) => ((step - first) / (last - first || 1)) * (width - MARGINS.l - MARGINS.r);
  const labelOf = (cluster) => [...new Set(cluster.map((mark) => mark.label))].join(",");
  const reachOf = (cluster) => ((labelOf(cluster).length + 1) * PIXELS_PER_LETTER) / 2;
  const inRange = marks.filter((mark) => mark.step >= first && mark.step <= last);
  const clusters = [];
  for (const mark of inRange.sort((a, b) => a.step - b.step)) {
    let cluster = [mark];
    while (clusters.length) {
      const before = clusters.at(-1);
      if (pixelOf(cluster[0].step) - pixelOf(before[0].step) >= reachOf(before) + reachOf(cluster)) break;
      cluster = [...clusters.pop(), ...cluster];
    }
    clusters.push(cluster);
  }
  const gravestOf = (cluster) => Object.keys(TONES).find((tone) => cluster.some((mark) => mark.severity === tone));
  return {
    shapes: inRange.map(({ step, severity }) => ({
      type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper",
      line: { color: TONES[severity], width: 1, dash: severity === "error" ? "solid" : "dot" },
    })),
    annotations: clusters.map((cluster) => ({
      x: cluster[0].step, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, borderpad: 0,
      text: labelOf(cluster),
      hovertext: cluster.map((mark) => asText(mark.name)).join("<br>"),
      font: { size: 12, color: TONES[gravestOf(cluster)] },
    })),
  };
}

// ---- Charts

function specOf(chart) {
  const spec = JSON.parse(chart.dataset.spec);
  const controls = chart.closest(".why");
  if (!controls) return spec;
  return {
    metric: controls.querySelector(".metric").value,
    byRun: controls.querySelector(".by-run").checked,
    isLogarithmic: chart.matches(".chosen") && controls.querySelector(".logarithmic").checked,
    ...spec,
  };
}

function draw(chart) {
  const spec = specOf(chart);
  const { traces, marks } = spec.run ? ofOneRun(spec) : { traces: overlay(spec), marks: [] };
  const { axis } = spec.run ? runs[spec.run] : environments[spec.environment];
  const size = isPrinting ? PRINTED_SIZE : { width: chart.clientWidth, height: chart.clientHeight };
  const places = [...traces.flatMap((trace) => trace.x.slice(-1)), ...marks.map((mark) => mark.step)];
  const range = [0, 1.02 * Math.max(...places, 0) || 1];
  const named = traces.filter((trace) => trace.showlegend !== false).length;
  const layout = {
    ...size,
    margin: MARGINS,
    font: { family: "system-ui, sans-serif" },
    showlegend: spec.hasLegend !== false && named <= MOST_IN_LEGEND && (named > 1 || !spec.run),
    // It stands above the labels of the marks.
    legend: { orientation: "h", x: 0, y: marks.length ? 1.13 : 1, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
    xaxis: { range, title: { text: spec.inSeconds ? "seconds of training" : axis === "steps" ? "environment steps" : axis } },
    yaxis: { automargin: true, exponentformat: "e", ...(spec.isLogarithmic ? { type: "log" } : { type: "linear", range: rangeOfSoundRuns(traces) }) },
    // On a phone, a drag should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layoutOfMarks(marks, range, size.width),
  };
  const isNew = !chart.data;
  Plotly.react(chart, traces, layout, { displayModeBar: false });
  if (isNew) chart.on("plotly_legendclick", ({ data, curveNumber }) => hideClicked(data[curveNumber]));
  upToDate.add(chart);
}

/** A click on a legend hides those runs in all charts. Returning false keeps plotly out of it. */
function hideClicked(trace) {
  if (trace.meta) setHidden((id) => runs[id].isHidden || trace.meta.includes(id));
  return !trace.meta;
}

/** A chart is drawn once it comes into view, so that a page of many runs opens at once. */
function redraw(some = charts) {
  some.forEach((chart) => upToDate.delete(chart));
  some.filter((chart) => chartsInView.has(chart) && chart.clientWidth).forEach(draw);
}

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) chartsInView.delete(target);
    else chartsInView.add(target);
    if (isIntersecting && !upToDate.has(target) && !isPrinting) draw(target);
  }
}, { rootMargin: "600px" });

// ---- Controls

function setHidden(isHidden) {
  const ids = Object.keys(runs);
  const hidden = new Set(ids.filter(isHidden));
  for (const id of ids) {
    runs[id].isHidden = hidden.has(id);
    document.getElementById(id).classList.toggle("is-hidden", hidden.has(id));
  }
  for (const switches of document.querySelectorAll(".switches")) {
    const areAllHidden = runsOf(switches).every((id) => hidden.has(id));
    switches.firstElementChild.textContent = areAllHidden ? "show" : "hide";
  }
  const notice = document.getElementById("hidden-runs");
  notice.hidden = !hidden.size;
  notice.firstElementChild.textContent = `The charts leave out ${hidden.size} of ${ids.length} runs. The tables count all.`;
  redraw(charts.filter((chart) => !chart.closest(".run")));
}

function runsOf(switches) {
  return switches.dataset.runs.trim().split(" ");
}

function onButton(button) {
  if (button.dataset.action === "all") return setHidden(() => false);
  const own = runsOf(button.parentElement);
  if (button.dataset.action === "only") return setHidden((id) => !own.includes(id));
  const hides = !own.every((id) => runs[id].isHidden);
  return setHidden((id) => (own.includes(id) ? hides : runs[id].isHidden));
}

/** List the metrics of an environment's runs, with ours first, under the start of their keys. */
function fillMetrics(controls) {
  const { environment } = JSON.parse(controls.querySelector(".chosen").dataset.spec);
  const ids = environments[environment].groups.flatMap((group) => group.runs);
  const names = [...new Set(ids.flatMap((id) => Object.keys(runs[id].curves)))];
  names.sort((a, b) => b.startsWith("rl/") - a.startsWith("rl/") || a.localeCompare(b));
  const select = controls.querySelector(".metric");
  select.append(...names.map((name) => new Option(name.replace(/^rl\//, ""), name)));
  select.value = names.find((name) => name === "rl/sampling/length_mean") ?? names[0];
  controls.addEventListener("change", () => redraw([...controls.querySelectorAll(".chart")]));
}

function openLinkedRun() {
  const section = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!section?.matches(".run")) return;
  section.open = true;
  section.scrollIntoView();
}

let closedBeforePrinting = [];

function beforePrinting() {
  isPrinting = true;
  closedBeforePrinting = [...document.querySelectorAll(".run:not([open]), .why:not([open])")];
  closedBeforePrinting.forEach((section) => (section.open = true));
  charts.forEach(draw);
}

function afterPrinting() {
  isPrinting = false;
  closedBeforePrinting.forEach((section) => (section.open = false));
  redraw();
}

let drawnWidth = innerWidth;

addEventListener("resize", () => {
  if (innerWidth !== drawnWidth && !isPrinting) redraw();
  drawnWidth = innerWidth;
});
addEventListener("click", (event) => {
  if (event.target.matches("button")) {
    event.preventDefault(); // It would also open the section that the button is in.
    onButton(event.target);
  } else if (event.target.matches("a") && event.target.hash === location.hash) {
    openLinkedRun();
  }
});
addEventListener("hashchange", openLinkedRun);
addEventListener("beforeprint", beforePrinting);
addEventListener("afterprint", afterPrinting);

document.querySelectorAll(".why").forEach(fillMetrics);
setHidden((id) => runs[id].isHidden);
charts.forEach((chart) => observer.observe(chart));
openLinkedRun();
