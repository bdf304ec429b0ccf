"use strict";
// The server draws the figures. Here they get the page's colours, and the reader's smoothing, scale and zoom.

const USUAL_SMOOTHING = 0.6;
let loading;

// Plotly is slow to start, so only a view with charts asks for it. A report holds it already.
function withPlotly() {
  return window.Plotly ?? (loading ??= new Promise((onload, onerror) =>
    document.head.append(el("script", { src: "plotly.min.js", onload, onerror }))).finally(() => (loading = null)));
}

function template() {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  return {
    layout: {
      paper_bgcolor: colour("--card"),
      plot_bgcolor: colour("--card"),
      font: { color: colour("--soft"), family: "system-ui, sans-serif", size: 11 },
      hoverlabel: { bgcolor: colour("--card"), font: { color: colour("--ink") }, namelength: 40 },
      modebar: { bgcolor: "rgba(0,0,0,0)", color: colour("--soft"), activecolor: colour("--link") },
      xaxis: { ...axis, title: { standoff: 6 } },
      yaxis: { ...axis, minorloglabels: "complete" },
    },
  };
}

function plot(node, data, layout) {
  const buttons = [["toImage", "resetScale2d"]];
  const options = { displaylogo: false, responsive: true, modeBarButtons: buttons, doubleClick: "autosize", showTips: false };
  // On a phone, a drag must scroll the page.
  return Plotly.react(node, data, { ...layout, template: template(), dragmode: !narrow.matches && "zoom" }, options);
}

// A moving mean that starts without bias.
function smoothed(values, memory) {
  let sum = 0;
  let weight = 0;
  return values.map((value) => (sum = memory * sum + value) / (weight = memory * weight + 1));
}

// The traces that are shown, each with only its points within that span of the x axis.
function inSight(data, span) {
  const isInside = (x) => !span || (x >= span[0] && x <= span[1]);
  return data.filter((trace) => trace.visible !== "legendonly" && trace.type === "scatter")
    .map((trace) => ({ ...trace, y: trace.y.filter((y, index) => Number.isFinite(y) && isInside(trace.x[index])) }));
}

// The range that holds all of those traces' points, or null if they have fewer than two different ones.
function rangeOf(traces, isLog) {
  const all = traces.flatMap((trace) => trace.y).filter((y) => !isLog || y > 0);
  const [low, high] = [Math.min, Math.max].map((pick) => all.reduce((a, b) => pick(a, b), all[0]));
  if (!(low < high)) return null;
  return isLog ? [low / (high / low) ** 0.05, high * (high / low) ** 0.05] : [low - 0.05 * (high - low), high + 0.05 * (high - low)];
}

// Round values for a log axis, few enough not to touch. Plotly's own labels crowd towards each power of ten.
function logTicks([low, high], most = 6) {
  if (high < 4 * low) return {};
  const powers = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) powers.push(power);
  const within = (digits, every) => powers.filter((power) => power % every === 0)
    .flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))).filter((y) => y >= low && y <= high);
  const choices = [[[1, 2, 5], 1], [[1, 3], 1], [[1], 1], [[1], 2], [[1], 4], [[1], 16]].map((choice) => within(...choice));
  const tickvals = choices.find((ticks) => ticks.length <= most) ?? choices.at(-1);
  return { tickvals, ticktext: tickvals.map((y) => (y >= 1e-3 && y < 1e12 ? show.short(y) : y.toExponential())) };
}

// One huge loss would flatten all the others. Returns a range that leaves the far outliers off the top, if there are any.
// A run whose name is among the `dead` does not set the top at all, unless no other is shown.
function usefulRange(data, dead) {
  const [whole, living] = [rangeOf(data), rangeOf(data.filter((trace) => !dead.includes(trace.meta?.run)))];
  if (living && whole[1] > living[1] + 0.25 * (living[1] - living[0])) {
    const kept = data.filter((trace) => !dead.includes(trace.meta?.run));
    return usefulRange(kept, []) ?? living;
  }
  const lines = data.filter((trace) => trace.mode !== "markers" && trace.name !== "abandoned");
  const sorted = (values) => [...values].sort((a, b) => a - b);
  const all = sorted(data.flatMap((trace) => trace.y));
  // Of the lowest curve, so that a run that diverged does not set the scale for those beside it.
  const usual = Math.min(...lines.map((trace) => sorted(trace.y)).filter((y) => y.length).map((y) => y[y.length >> 1]));
  const limit = Math.max(12, 4 * usual); // above any untrained model's loss
  if (!(all.at(-1) > 1.5 * limit)) return null;
  const kept = all.filter((value) => value <= limit);
  const top = Math.min(kept.at(-1), 1.1 * Math.max(2 * usual, ...lines.map((trace) => trace.y[0]).filter((first) => first <= limit)));
  const margin = 0.05 * (top - kept[0]) || 0.1;
  return [kept[0] - margin, top + margin];
}

function toggleRun(name) {
  const hidden = address.query.getAll("hide");
  address.change({ hide: hidden.includes(name) ? hidden.filter((other) => other !== name) : [...hidden, name] });
}

function drawChart(card, chart, query, dead) {
  const [, node, note] = card.children;
  const memory = Math.min(0.99, Math.max(0, Number(query.get("smooth") ?? USUAL_SMOOTHING) || 0));
  const data = structuredClone(chart.figure.data);
  for (const trace of data) if (trace.meta?.smooth) trace.y = smoothed(trace.y, memory);
  for (const trace of data) if (query.getAll("hide").includes(trace.meta?.run)) trace.visible = "legendonly";
  node.hidden = !(note.hidden = data.length > 0);
  if (node.hidden) return;
  const layout = structuredClone(chart.figure.layout);
  const span = query.has("from") ? [Number(query.get("from")), Number(query.get("to"))] : null;
  if (span) layout.xaxis.range = span;
  if (query.has("log")) layout.yaxis.type ??= "log";
  if (query.has("logx")) {
    layout.xaxis.type = "log";
    layout.xaxis.range &&= layout.xaxis.range.map((end) => Math.log10(Math.max(end, 1e-3)));
  }
  const isLog = layout.yaxis.type === "log";
  const zoomed = query.get(`y.${chart.id}`)?.split("~").map(Number);
  const seen = inSight(data, span);
  const useful = !zoomed && !isLog && chart.id.endsWith("loss") && !query.has("all") && usefulRange(seen, dead);
  // Plotly would fit the y axis to the whole of each curve, and not to the part that is zoomed in on.
  const fitted = span && layout.yaxis.rangemode !== "tozero" && rangeOf(seen, isLog);
  const range = zoomed || useful || fitted;
  if (range) layout.yaxis.range = isLog ? range.map((end) => Math.log10(Math.max(end, range[1] * 1e-6))) : range;
  // An event's mark stays in sight, at the edge.
  for (const trace of data) if (range && trace.customdata) trace.y = trace.y.map((y) => Math.min(y, range[1] - 0.04 * (range[1] - range[0])));
  fill(card.firstChild, chart.title, useful && el("span", { class: "soft" }, " · higher values are off the chart ",
    el("a", { href: address.to(address.page, [...query, ["all", 1]]) }, "Show all")));
  layout.yaxis.fixedrange = narrow.matches || chart.id === "layers";
  const extent = isLog && (range || rangeOf(seen, true));
  if (extent) Object.assign(layout.yaxis, { nticks: 4 }, logTicks([Math.max(extent[0], extent[1] * 1e-60), extent[1]]));
  // Room for the usual labels: a chart that has to widen a margin is drawn twice.
  layout.margin = { l: 48, r: 8, t: layout.showlegend ? 44 : 8, b: 48 };
  if (chart.id === "layers" && !narrow.matches) Object.assign(layout.margin, { l: 132, r: 96 });
  layout.legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  if (address.page !== "compare") layout.legend.uirevision = "kept"; // there, the address says what is hidden
  const first = !node.on;
  plot(node, data, layout);
  if (!first) return;
  node.on("plotly_relayout", (change) => {
    const ends = [0, 1].map((end) => change[`xaxis.range[${end}]`]);
    const [from, to] = ends.map((end) => Number((address.query.has("logx") ? 10 ** end : end)?.toPrecision(8)));
    const [low, high] = [0, 1].map((end) => change[`yaxis.range[${end}]`])
      .map((end) => Number((node.layout.yaxis.type === "log" ? 10 ** end : end)?.toPrecision(5)));
    const changes = { ...(from < to && { from, to }), ...(low < high && { [`y.${chart.id}`]: `${low}~${high}` }) };
    if (Object.keys(changes).length) address.change(changes);
    else if (change["xaxis.autorange"] || change["yaxis.autorange"]) resetZoom();
  });
  node.on("plotly_legendclick", ({ data, curveNumber }) => {
    const run = data[curveNumber].meta?.run;
    if (run != null) toggleRun(run);
    return run == null;
  });
  node.on("plotly_legenddoubleclick", ({ data, curveNumber }) => data[curveNumber].meta?.run == null);
  node.on("plotly_click", ({ points }) => {
    const mark = points.find((point) => point.customdata != null);
    if (mark) address.change({ event: mark.customdata });
  });
}

const zoomKeys = (query) => [...query.keys()].filter((key) => ["from", "to", "all"].includes(key) || key.startsWith("y."));
const resetZoom = () => address.change(Object.fromEntries(zoomKeys(address.query).map((key) => [key, null])));

function drawCharts(grid, charts, query, dead = []) {
  const cardOf = (chart) => el("section", { class: "card", "data-id": chart.id },
    el("h2", {}, chart.title), el("div", { class: "plot" }), el("div", { class: "note" }, chart.note));
  if (grid.children.length !== charts.length) grid.replaceChildren(...charts.map(cardOf));
  // One at a time, so that the first is seen at once and the page answers meanwhile.
  const drawFrom = (index) => {
    if (index >= charts.length || !grid.isConnected) return;
    grid.next = setTimeout(drawFrom, 0, index + 1);
    drawChart(grid.children[index], charts[index], query, dead);
  };
  clearTimeout(grid.next);
  drawFrom(0);
}

// The dark end of a colour scale would vanish on a dark card.
function lightened(colour) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  const [red, green, blue] = pen.getImageData(0, 0, 1, 1).data;
  const brightness = 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  const white = Math.max(0, (130 - brightness) / (255 - brightness));
  return `rgb(${[red, green, blue].map((value) => Math.round(value + white * (255 - value))).join(", ")})`;
}

function drawStudy(node, figure) {
  const { data, layout } = structuredClone(figure);
  const ink = getComputedStyle(document.body).color;
  const dark = document.documentElement.dataset.theme === "dark";
  for (const part of data.flatMap((trace) => [trace.line, trace.marker])) {
    if (dark && typeof part?.color === "string") part.color = part.color === "black" ? ink : lightened(part.color);
  }
  for (const title of layout.annotations ?? []) title.font = { size: 13, color: ink };
  plot(node, data, { ...layout, title: undefined, margin: { l: 8, r: 8, t: 36, b: 8 }, uirevision: "kept" });
}

function chartControls() {
  const axes = ["step", "tokens", "time"].map((x) =>
    el("button", { type: "button", onclick: () => address.change({ x, from: null, to: null }) }, x));
  const slider = el("input", { type: "range", min: 0, max: 0.99, step: 0.01, onchange: () => address.change({ smooth: slider.value }) });
  const box = (key) => el("input", { type: "checkbox", onchange: ({ target }) => address.change({ [key]: target.checked ? 1 : null }) });
  const [log, logx] = [box("log"), box("logx")];
  const zoomBy = (factor) => () => {
    const { range, type } = document.querySelector(".js-plotly-plot").layout.xaxis;
    const [from, to] = [range[1] - factor * (range[1] - range[0]), range[1]].map((end) => (type === "log" ? 10 ** end : end));
    address.change({ from: Number(from.toPrecision(8)), to: Number(to.toPrecision(8)) });
  };
  const reset = el("button", { type: "button", onclick: resetZoom }, "Reset zoom");
  const node = el("div", { class: "row" },
    el("div", { class: "choice", role: "group", "aria-label": "Axis" }, axes),
    el("label", {}, "Smoothing", slider), el("label", {}, log, "Log y"), el("label", {}, logx, "Log x"),
    el("div", { class: "choice" }, el("button", { type: "button", onclick: zoomBy(0.5) }, "Later half"), reset),
    el("span", { class: "soft wide" }, "Drag across, or up and down, to zoom."));
  node.update = (query) => {
    for (const button of axes) button.setAttribute("aria-pressed", button.textContent === (query.get("x") ?? "step"));
    if (document.activeElement !== slider) slider.value = query.get("smooth") ?? USUAL_SMOOTHING;
    [log.checked, logx.checked, reset.disabled] = [query.has("log"), query.has("logx"), !zoomKeys(query).length];
  };
  return node;
}
