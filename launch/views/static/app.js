"use strict";
// Address -> data -> view. The data comes from the server, again every few seconds, or from inside a report.

const REFRESH_MS = 2000;
const VIEWS = new Map([
  ["runs", [runsView, "index", []]],
  ["studies", [studiesView, "index", []]],
  ["run", [runView, "run", ["name", "x", "from", "to"]]],
  ["compare", [compareView, "compare", ["run", "x", "from", "to"]]],
  ["study", [studyView, "study", ["name"]]],
]);
const report = JSON.parse(document.getElementById("views")?.textContent ?? "null");
const live = document.getElementById("live");
let shown = {};
let fetched = {};
let turn = 0;

function fromReport(source, query) {
  const x = query.get("x") ?? "step";
  if (source === "index") return report.index;
  if (source !== "compare") {
    return new Map(report[source]).get(query.get("name"))?.[source === "run" ? x : Number(narrow.matches)];
  }
  const [names, groups] = [query.getAll("run"), report.compare[x].filter((group) => group.charts.length)];
  const traces = (index) => groups.flatMap((group) => group.charts[index].figure.data).filter((trace) => names.includes(trace.meta.run));
  return {
    charts: (groups[0]?.charts ?? []).map((chart, index) => ({ ...chart, figure: { layout: { ...chart.figure.layout, showlegend: true }, data: traces(index) } })),
    runs: report.index.runs.filter((run) => names.includes(run.name)),
    configs: Object.assign({}, ...groups.map((group) => group.configs)),
    measures: Object.assign({}, ...groups.map((group) => group.measures)),
    damaged: Object.fromEntries(groups.flatMap((group) => Object.entries(group.damaged)).filter(([name]) => names.includes(name))),
  };
}

async function fromServer(source, asked, again) {
  if (source === "study" && narrow.matches) asked.append("narrow", 1);
  const url = `api/${source}?${asked}`;
  if (url === fetched.url && !again) return fetched.data;
  const headers = url === fetched.url && fetched.tag ? { "If-None-Match": fetched.tag } : {};
  const before = fetched;
  const response = await fetch(url, { headers, cache: "no-store" });
  if (response.status === 304) return before.data;
  const data = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  fetched = { url, data, tag: response.headers.get("ETag") };
  return data;
}

async function render(again = false) {
  const [page, query, mine] = [address.page, address.query, ++turn];
  const [view, source, keys] = VIEWS.get(page) ?? VIEWS.get("runs");
  const asked = new URLSearchParams([...query].filter(([key]) => keys.includes(key)));
  const main = document.querySelector("main");
  if (!main.children.length) main.append(el("p", { class: "soft" }, "Reading the runs…"));
  let data;
  try {
    const answer = report ? fromReport(source, query) ?? { error: "That is not in this report." } : fromServer(source, asked, again);
    [data] = await Promise.all([answer, source !== "index" && withPlotly()]);
    live.textContent = report ? `Report of ${new Date(1000 * report.made).toLocaleString()}` : "Live";
    live.className = report ? "dated" : "";
  } catch {
    live.textContent = "No answer from the server";
    live.className = "lost";
    return;
  }
  if (mine !== turn || (again && data === shown.data)) return;
  const subject = JSON.stringify([page, query.get("name"), query.getAll("run"), data.error]);
  if (subject !== shown.subject) {
    for (const node of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(node);
    const fresh = el("main");
    main.replaceWith(fresh);
    const failed = () => fill(fresh, el("section", { class: "card verdict bad" }, el("h2", {}, query.get("name") ?? "Nothing to show"), el("p", {}, data.error)));
    shown = { subject, update: data.error ? failed : view(fresh) };
    document.title = [query.get("name"), "Widthwise"].filter(Boolean).join(" · ");
    document.getElementById("to-runs")?.setAttribute("aria-current", !page.startsWith("stud"));
    document.getElementById("to-studies")?.setAttribute("aria-current", page.startsWith("stud"));
    scrollTo(0, 0);
  }
  shown.update((shown.data = data), query);
}

async function refresh() {
  try {
    // Not in the middle of a drag, which a redraw would end.
    if (!document.hidden && !document.querySelector(".dragcover")) await render(true);
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

// A mail client's preview, or a browser that blocks cookies, throws at the very mention of localStorage.
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

setTheme(stored((storage) => storage.getItem("widthwise-theme")) ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
document.getElementById("theme").onclick = ({ target }) => {
  stored((storage) => storage.setItem("widthwise-theme", target.textContent.toLowerCase()));
  setTheme(target.textContent.toLowerCase());
  render();
};
if (report?.is_one_page) {
  document.querySelector("nav").remove();
  document.querySelector(".brand").removeAttribute("href");
}
if (report?.home) address.home = address.to(report.home[0], { name: report.home[1] });
addEventListener("hashchange", () => render());
narrow.onchange = () => render();
render().finally(() => report || setTimeout(refresh, REFRESH_MS));
