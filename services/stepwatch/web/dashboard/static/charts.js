// A run's charts. They zoom together, and the zoom is in the URL. Each zoom asks for finer points.
const COLOURS = ["#3b82d9", "#1f9e89", "#9467d8", "#c98a1b", "#4aa3c2", "#7f9b2e", "#c7679f", "#8d7a66"];
const TIMES = [[1000, " s"], [1, " ms"], [0.001, " µs"]];
const UNITS = {
  memory: [[2 ** 40, " TiB"], [2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"], [1, " B"]],
  latency: TIMES,
  gap: TIMES,
  metric: [[1, ""]],
  cpu: [[1, "%"]],
  gpu: [[1, "%"]],
};
const VIEW = ["phase", "allocator", "axis", "metric", "worker"];
const TIMEOUT_MS = 60_000;
const charts = [...document.querySelectorAll(".chart")];
const { axis: axisName, clock, seconds } = charts[0]?.dataset ?? {};
const byDate = axisName === "time" && clock === "dated";
// Times with no date count from the year 2000. Readings with no time are a second apart from then.
const isUndated = axisName === "time" && !byDate;
const ORIGIN_MS = Date.UTC(2000, 0, 1);
const ELAPSED = [[3_600_000, " h"], [60_000, " min"], [1000, " s"]];
const [xSize, xUnit] = clock === "elapsed" ? (ELAPSED.find(([ms]) => seconds * 1000 >= 3 * ms) ?? ELAPSED.at(-1)) : [1000, ""];
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
// Under each chart, for what it cannot draw: that it is empty, stale or simplified.
const notes = new Map(charts.map((chart) => [chart, element("p", { className: "muted text chart-note" })]));
notes.forEach((note, chart) => chart.after(note));
// A worker keeps its colour in every chart and at every zoom. The one whose memory grows is red.
const colours = new Map();
let growing;
let loading;

// The library reads tags in text, so a name's own are written as entities.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// It would show numbers as local time, and reads and writes text as it stands.
const toAxis = (x) => (byDate ? new Date(x).toISOString().slice(0, -1) : isUndated ? (x - ORIGIN_MS) / xSize : x);
const fromAxis = (x) => (typeof x === "string" ? Date.parse(withTime(x).replace(" ", "T") + "Z") : isUndated ? ORIGIN_MS + x * xSize : x);
const withTime = (text) => text + "0000-01-01 00:00:00".slice(text.length);

function colour(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}

function readZoom() {
  const params = new URLSearchParams(location.search);
  const zoom = ["low", "high"].map((name) => parseFloat(params.get(name)));
  return zoom[0] < zoom[1] && zoom.every((end) => Math.abs(end) < 8e15) ? zoom : null;
}

// The page chose its defaults from the alerts of the moment, and another reader's may differ. So
// the address names them all.
function address(zoom, changes = {}) {
  const url = new URL(location);
  const shown = new URL(charts[0].dataset.source, location).searchParams;
  const view = Object.fromEntries(VIEW.map((name) => [name, shown.get(name)]));
  for (const [name, value] of Object.entries({ ...view, low: zoom?.[0], high: zoom?.[1], ...changes })) {
    if (value === null || value === undefined) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  return url;
}

// Forms that lead back to this view keep its zoom.
function updateForms(params) {
  const forms = [...document.querySelectorAll("main form")].filter((form) => new URL(form.action).pathname === location.pathname);
  for (const form of forms) {
    for (const name of [...VIEW, "low", "high"]) {
      const field = form.querySelector(`[name=${name}]`) ?? form.appendChild(element("input", { type: "hidden", name }));
      if (field.type === "hidden") field.value = params.get(name) ?? "";
    }
  }
}

function setZoom(zoom) {
  const url = address(zoom);
  history.replaceState(null, "", url);
  updateForms(url.searchParams);
  // run.js makes the other panels and their links follow.
  document.dispatchEvent(new Event("stepwatch:view"));
  load();
}

function link(text, url) {
  return element("a", { textContent: text, href: url.search });
}

function say(chart, parts) {
  const fresh = document.createElement("p");
  fresh.append(...parts);
  const note = notes.get(chart);
  // Writing the same again would take the focus from a link.
  if (fresh.innerHTML !== note.innerHTML) note.replaceChildren(...fresh.childNodes);
  note.hidden = !parts.length;
}

function label(text, tone, place) {
  return { text, showarrow: false, font: { color: colour(tone), size: 11 }, ...place };
}

function rule(tone, place) {
  return { type: "line", line: { color: colour(tone), width: 1, dash: "dash" }, ...place };
}

// A limit far ahead would squeeze the past into a corner, so the forecast is cut at as far again.
function drawForecast({ x, y, ends, bytes, is_pool_first: isPoolFirst }, first, size) {
  const until = Math.min(ends[2], x + Math.max(x - first, 1));
  const at = (end, moment) => (end <= moment ? bytes : y + ((bytes - y) * (moment - x)) / (end - x));
  const [soonest, likely] = ends.map((end) => Math.max(Math.min(end, until), x));
  const band = [[x, y], [soonest, at(ends[0], soonest)], [until, at(ends[0], until)], [until, at(ends[2], until)]];
  const trace = (points, style) => ({
    x: points.map((point) => toAxis(point[0])),
    y: points.map((point) => point[1] / size),
    mode: "lines",
    hoverinfo: "skip",
    ...style,
  });
  const name = isPoolFirst ? "forecast, until the shared pool is full" : "forecast";
  return [
    trace(band, { fill: "toself", fillcolor: "rgba(220, 70, 70, 0.15)", line: { width: 0 }, showlegend: false }),
    trace([[x, y], [likely, at(ends[1], likely)]], { name, line: { color: colour("bad"), dash: "dot" } }),
  ];
}

// They have no height, so they go along the top, on an axis of their own.
function drawNonFinite(places) {
  return {
    name: "NaN or infinite",
    x: places.map(toAxis),
    y: places.map(() => 1),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: colour("bad") },
    cliponaxis: false,
    hovertemplate: "NaN or infinite<extra></extra>",
  };
}

function drawLine({ worker, workers, age, passes, x, y }, size, format, repeats) {
  if (worker !== null && !colours.has(worker)) colours.set(worker, COLOURS[colours.size % COLOURS.length]);
  const [color, width, zorder] =
    worker === null ? [colour("muted"), 1, -1] : worker === growing ? [colour("bad"), 2, 1] : [colours.get(worker), 1.25, 0];
  // A line through the points of several passes would jump between them at every step.
  const isMixed = worker === null ? repeats : passes > 1;
  const detail = worker === null ? " (worker %{customdata})" : age ? " (an earlier pass)" : "";
  return {
    name: worker === null ? "other workers" : `worker ${asText(worker)}`,
    x: x.map(toAxis),
    y: y.map((value) => value / size),
    customdata: workers?.map(asText),
    mode: isMixed ? "markers" : x.length < 40 ? "lines+markers" : "lines",
    line: { color, width },
    marker: { color, size: isMixed && x.length >= 40 ? 2 : 6 },
    opacity: age ? 0.4 : 1,
    zorder,
    legendgroup: JSON.stringify(worker),
    hovertemplate: format + detail,
  };
}

// The highest point in sight of the workers that share a line.
function findSharedPeak(lines, zoom) {
  const { x, y, workers } = lines.find((line) => line.worker === null) ?? { x: [] };
  const points = x.map((at, index) => ({ x: at, y: y[index], worker: workers[index] }));
  const inSight = points.filter((point) => !zoom || (point.x >= zoom[0] && point.x <= zoom[1]));
  return inSight.sort((a, b) => b.y - a.y)[0];
}

function explain({ lines, limit, non_finite: nonFinite }, zoom, peak) {
  const parts = [];
  if (!lines.length && !nonFinite.length) {
    const isLive = document.querySelector("[data-refresh]");
    if (zoom) return ["Nothing was recorded in this range. ", link("Show the whole run", address(null))];
    return [isLive ? "Nothing has been recorded yet. The chart fills in as it arrives." : "Nothing was recorded for this choice."];
  }
  if (limit && limit.worker !== null) parts.push(`Limits differ between workers. That of worker ${limit.worker} is ${limit.text}. `);
  if (lines.some((line) => line.age)) {
    const dots = lines.some((line) => line.passes > 1) ? ", and the oldest are dots" : "";
    parts.push(`Step numbers repeat. Earlier passes over them are faint${dots}. `);
  }
  if (peak) parts.push("The highest of the other workers here is ", link(`worker ${peak.worker}`, address(zoom, { worker: peak.worker })), ".");
  return parts;
}

function draw(chart, points, zoom) {
  const { lines, limit, growth, non_finite: nonFinite } = points;
  const { measure } = chart.dataset;
  const highest = Math.max(0, ...lines.map((line) => Math.max(...line.y)));
  const first = Math.min(...lines.map((line) => line.x[0]));
  const units = UNITS[measure];
  const [size, unit] = units.find(([least]) => highest >= least) ?? units.at(-1);
  const format = measure === "metric" ? "%{y:,.6~g}" : `%{y:,.4~r}${unit}`;
  const repeats = lines.some((line) => line.age);
  const traces = lines.map((line, index) => ({
    ...drawLine(line, size, format, repeats),
    showlegend: line.worker !== lines[index - 1]?.worker,
  }));
  const shapes = [];
  const annotations = [];
  const forecast = growth?.forecast;
  if (forecast && lines.length && !(zoom && zoom[1] < forecast.x)) traces.push(...drawForecast(forecast, first, size));
  const top = Math.max(0, ...traces.map((trace) => Math.max(...trace.y)));
  if (limit && limit.bytes / size <= 2 * top) {
    const y = limit.bytes / size;
    const text = `limit${limit.worker === null ? "" : ` of worker ${asText(limit.worker)}`}: ${limit.text}`;
    shapes.push(rule("bad", { xref: "paper", x0: 0, x1: 1, y0: y, y1: y }));
    annotations.push(label(text, "bad", { xref: "paper", x: 1, xanchor: "right", y, yanchor: "bottom" }));
  }
  const peak = findSharedPeak(lines, zoom);
  if (peak && lines.every((line) => line.worker === null || Math.max(...line.y) < peak.y)) {
    annotations.push(label(`worker ${asText(peak.worker)}`, "text", { x: toAxis(peak.x), y: peak.y / size, yanchor: "bottom" }));
  }
  say(chart, explain(points, zoom, peak));
  if (growth && growth.onset !== null && lines.length) {
    const x = toAxis(growth.onset);
    const text = `growth from step ${growth.onset_step.toLocaleString("en")}`;
    shapes.push(rule("warn", { yref: "paper", x0: x, x1: x, y0: 0, y1: 1 }));
    annotations.push(label(text, "warn", { yref: "paper", x, xanchor: "left", y: 1, yanchor: "bottom" }));
  }
  if (nonFinite.length) traces.push(drawNonFinite(nonFinite));
  if (!traces.length) {
    annotations.push(label("No data", "muted", { xref: "paper", yref: "paper", x: 0.5, y: 0.5 }));
  }
  // An axis with no trace on it is not drawn.
  const drawn = traces.length ? traces : [{ x: [], y: [] }];
  const axis = { gridcolor: colour("line"), zeroline: false, ticklabelstandoff: 6, automargin: true, visible: traces.length > 0 };
  const layout = {
    margin: { l: 8, r: 8, t: 20, b: 8 },
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    xaxis: { ...axis, visible: axis.visible || Boolean(zoom), type: byDate ? "date" : "linear", ticksuffix: isUndated ? xUnit : "", range: zoom?.map(toAxis), separatethousands: true, exponentformat: "none" },
    yaxis: {
      ...axis,
      visible: lines.length > 0,
      fixedrange: true,
      rangemode: ["memory", "metric"].includes(measure) ? "normal" : "tozero",
      ticksuffix: unit,
      exponentformat: "e",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", tracegroupgap: 0, uirevision: "kept" },
    showlegend: traces.length > 1 || nonFinite.length > 0,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    shapes,
    annotations,
  };
  return Plotly.react(chart, drawn, layout, { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false });
}

async function fetchPoints(chart, zoom, signal) {
  const url = new URL(chart.dataset.source, location);
  ["low", "high"].forEach((name, end) => (zoom ? url.searchParams.set(name, zoom[end]) : url.searchParams.delete(name)));
  const answer = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) }).catch(() => null);
  if (!answer) throw new Error("the server did not answer");
  if (answer.redirected || answer.status === 401) throw new Error("the session has ended");
  if (!answer.ok) throw new Error(`the server answered with status ${answer.status}`);
  return answer.json();
}

function sayFailure(chart, error) {
  const stale = chart.data?.[0].x.length ? " What it shows is from before." : "";
  const headline = element("strong", { textContent: "This chart could not be loaded" });
  headline.style.color = "var(--bad)";
  say(chart, [headline, `: ${error.message}.${stale} `, link("Try again", address(readZoom()))]);
}

// One chart at a time, so that a page costs the server one query at a time.
async function load() {
  loading?.abort();
  loading = new AbortController();
  const { signal } = loading;
  const zoom = readZoom();
  for (const chart of charts) {
    const points = await fetchPoints(chart, zoom, signal).catch((error) => {
      if (!signal.aborted) sayFailure(chart, error);
    });
    if (signal.aborted) return;
    if (!points) continue;
    if ("growth" in points) growing = points.growth?.worker;
    const isNew = !chart.on;
    await draw(chart, points, zoom);
    if (isNew) chart.on("plotly_relayout", followZoom);
  }
  if (!signal.aborted) loading = null;
}

function followZoom(change) {
  if (change["xaxis.autorange"]) setZoom(null);
  else if ("xaxis.range[0]" in change && "xaxis.range[1]" in change) {
    setZoom([change["xaxis.range[0]"], change["xaxis.range[1]"]].map(fromAxis));
  }
}

const MOVES = { in: [0.25, -0.25], out: [-0.5, 0.5], earlier: [-0.5, -0.5], later: [0.5, 0.5] };
for (const button of document.querySelectorAll("[data-zoom]")) {
  button.addEventListener("click", () => {
    const move = MOVES[button.dataset.zoom];
    const shown = readZoom() ?? charts.findLast((chart) => chart.data?.[0].x.length)?.layout.xaxis.range.map(fromAxis);
    setZoom(move && shown ? shown.map((end, index) => end + move[index] * (shown[1] - shown[0])) : null);
  });
}

document.addEventListener("stepwatch:refresh", () => {
  if (!loading && !charts.some((chart) => chart.matches(":active"))) load();
});
document.addEventListener("stepwatch:theme", load);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", load);
charts.forEach((chart) => say(chart, ["Loading…"]));
load();
