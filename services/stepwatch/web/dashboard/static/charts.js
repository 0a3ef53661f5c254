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
const charts = [...document.querySelectorAll(".chart")];
const byTime = charts[0].dataset.axis === "time";
let latestRequest = 0;
// The worker whose memory grows is red in every chart.
let growing;

// The library reads tags in text, so a name's own are written as entities.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// It would show numbers as local time, and reads and writes text as it stands.
const toAxis = (x) => (byTime ? new Date(x).toISOString().slice(0, -1) : x);
const fromAxis = (x) => (typeof x === "string" ? Date.parse(withTime(x).replace(" ", "T") + "Z") : x);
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

function setZoom(zoom) {
  const url = new URL(location);
  ["low", "high"].forEach((name, end) =>
    zoom ? url.searchParams.set(name, zoom[end]) : url.searchParams.delete(name),
  );
  history.replaceState(null, "", url);
  load();
}

function label(text, tone, place) {
  return { text, showarrow: false, font: { color: colour(tone), size: 11 }, ...place };
}

function rule(tone, place) {
  return { type: "line", line: { color: colour(tone), width: 1, dash: "dash" }, ...place };
}

// A limit far ahead would squeeze the past into a corner, so the forecast is cut at as far again.
function drawForecast({ x, y, ends }, limit, first, size) {
  const until = Math.min(ends[2], x + Math.max(x - first, 1));
  const at = (end, moment) => (end <= moment ? limit : y + ((limit - y) * (moment - x)) / (end - x));
  const [soonest, likely] = ends.map((end) => Math.max(Math.min(end, until), x));
  const band = [[x, y], [soonest, at(ends[0], soonest)], [until, at(ends[0], until)], [until, at(ends[2], until)]];
  const trace = (points, style) => ({
    x: points.map((point) => toAxis(point[0])),
    y: points.map((point) => point[1] / size),
    mode: "lines",
    hoverinfo: "skip",
    ...style,
  });
  return [
    trace(band, { fill: "toself", fillcolor: "rgba(220, 70, 70, 0.15)", line: { width: 0 }, showlegend: false }),
    trace([[x, y], [likely, at(ends[1], likely)]], { name: "forecast", line: { color: colour("bad"), dash: "dot" } }),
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

function draw(chart, { lines, limit, growth, non_finite: nonFinite }, zoom) {
  const { measure } = chart.dataset;
  const highest = Math.max(0, ...lines.flatMap((line) => line.y));
  const first = Math.min(...lines.map((line) => line.x[0]));
  const units = UNITS[measure];
  const [size, unit] = units.find(([least]) => highest >= least) ?? units.at(-1);
  const traces = lines.map(({ worker, x, y }, index) => ({
    name: worker === null ? "other workers" : `worker ${asText(worker)}`,
    x: x.map(toAxis),
    y: y.map((value) => value / size),
    mode: x.length < 40 ? "lines+markers" : "lines",
    ...(worker === null
      ? { zorder: -1, line: { width: 1, color: colour("muted") } }
      : worker === growing
        ? { zorder: 1, line: { width: 2, color: colour("bad") } }
        : { line: { width: 1.25, color: COLOURS[index % COLOURS.length] } }),
    hovertemplate: measure === "metric" ? "%{y:,.6~g}" : `%{y:,.4~r}${unit}`,
  }));
  const shapes = [];
  const annotations = [];
  if (growth?.forecast && lines.length) traces.push(...drawForecast(growth.forecast, limit, first, size));
  const top = Math.max(0, ...traces.flatMap((trace) => trace.y));
  if (limit && limit / size <= 2 * top) {
    const y = limit / size;
    shapes.push(rule("bad", { xref: "paper", x0: 0, x1: 1, y0: y, y1: y }));
    annotations.push(label("limit", "bad", { xref: "paper", x: 1, xanchor: "right", y, yanchor: "bottom" }));
  }
  if (growth && growth.onset !== null) {
    const x = toAxis(growth.onset);
    const text = `growth from step ${growth.onset_step.toLocaleString("en")}`;
    shapes.push(rule("warn", { yref: "paper", x0: x, x1: x, y0: 0, y1: 1 }));
    annotations.push(label(text, "warn", { yref: "paper", x, xanchor: "left", y: 1, yanchor: "bottom" }));
  }
  if (nonFinite.length) traces.push(drawNonFinite(nonFinite));
  if (!traces.length) {
    annotations.push(label("No steps here have this figure", "muted", { xref: "paper", yref: "paper", x: 0.5, y: 0.5 }));
  }
  const axis = { gridcolor: colour("line"), zeroline: false, ticklabelstandoff: 6, automargin: true, visible: traces.length > 0 };
  const layout = {
    margin: { l: 8, r: 8, t: 20, b: 8 },
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    xaxis: { ...axis, type: byTime ? "date" : "linear", range: zoom?.map(toAxis), separatethousands: true, exponentformat: "none" },
    yaxis: {
      ...axis,
      visible: lines.length > 0,
      fixedrange: true,
      rangemode: ["memory", "metric"].includes(measure) ? "normal" : "tozero",
      ticksuffix: unit,
      exponentformat: "e",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", uirevision: "kept" },
    showlegend: traces.length > 1 || nonFinite.length > 0,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    shapes,
    annotations,
  };
  return Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false });
}

async function load() {
  const request = ++latestRequest;
  const zoom = readZoom();
  for (const chart of charts) {
    const bounds = zoom ? `&low=${zoom[0]}&high=${zoom[1]}` : "";
    const answer = await fetch(chart.dataset.source + bounds).catch(() => null);
    const points = answer?.ok ? await answer.json() : null;
    if (request !== latestRequest) return;
    document.getElementById("offline").hidden = Boolean(points);
    if (!points) return;
    if ("growth" in points) growing = points.growth?.worker;
    const isNew = !chart.on;
    await draw(chart, points, zoom);
    if (isNew) chart.on("plotly_relayout", followZoom);
  }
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
    const shown = readZoom() ?? charts.findLast((chart) => chart.data?.length)?.layout.xaxis.range.map(fromAxis);
    setZoom(move && shown ? shown.map((end, index) => end + move[index] * (shown[1] - shown[0])) : null);
  });
}

document.addEventListener("stepwatch:refresh", () => {
  if (!charts.some((chart) => chart.matches(":active"))) load();
});
document.addEventListener("stepwatch:theme", load);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", load);
load();
