"use strict";
// Each view builds its frame once, and returns the function that brings it up to date.

const progressBar = (run) => {
  const done = el("span");
  done.style.width = `${100 * (run.progress ?? 0)}%`;
  return [el("span", { class: `bar ${run.state}` }, done), el("span", { class: "share" }, show.share(run.progress))];
};

// The page that a study saves of itself has no others to link to.
const runLink = (name, words = name) => (report?.is_one_page ? words : el("a", { href: address.to("run", { name }) }, words));
const studyLink = (name) => el("a", { href: address.to("study", { name }) }, name);

const COLUMNS = [
  ["name", "Run", "name", (run) => runLink(run.name)],
  ["state", "State", "", (run) => badge(run.state)],
  ["health", "Health", "", healthOf],
  ["progress", "Done", "number", progressBar],
  ["step", "Step", "number wide", (run) => show.whole(run.step)],
  ["loss", "Loss", "number wide", (run) => show.loss(run.loss)],
  ["val_loss", "Validation", "number", (run) => [run.is_best && [badge("best"), " "], show.loss(run.val_loss)]],
  ["tokens_per_s", "Tokens/s", "number wide", (run) => show.short(run.tokens_per_s)],
  ["seconds_left", "Left", "number wide", (run) => show.time(run.seconds_left)],
  ["updated", "Updated", "number wide", (run) => show.date(run.updated)],
  ["last_event", "Last event", "event wide", (run) => prose(run.last_event)],
];

// A study's trials are known by what was varied. On a phone, that takes the place of the name and the state.
function trialColumns(runs) {
  const keys = Object.keys(runs[0]?.varied ?? {});
  if (!keys.length) return COLUMNS;
  const varied = keys.map((key, index) => {
    const values = runs.map((run) => run.varied[key]);
    const texts = new Map(distinctly(values).map((text, row) => [runs[row].name, text]));
    const title = key.split(/(?<=[._])/).flatMap((part) => [part, el("wbr")]);
    return [key, title, "varied", (run) => (index ? texts.get(run.name) : runLink(run.name, texts.get(run.name)))];
  });
  const kept = (...columns) => columns.map((column) => COLUMNS.find(([key]) => key === column));
  const wide = (columns) => columns.map(([key, title, kind, cell]) => [key, title, `${kind} wide`, cell]);
  const trial = ["name", "Trial", "name", (run) => runLink(run.name, run.name.split("/").at(-1))];
  return [...varied, ...kept("val_loss", "health"), ...wide([...kept("state", "progress", "seconds_left"), trial])];
}

function runTable() {
  const [head, body] = [el("tr"), el("tbody")];
  const search = el("input", { type: "search", placeholder: "Filter by name, state or health", "aria-label": "Filter",
    oninput: () => address.change({ q: search.value }) });
  const picked = () => address.query.getAll("pick");
  const compare = el("button", { type: "button", class: "primary",
    onclick: () => (location.hash = address.to("compare", picked().map((name) => ["run", name]))) });
  const count = el("span", { class: "soft" });
  const node = el("section", { class: "card" },
    el("div", { class: "row" }, search, compare, count), el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), body)));

  const pick = (name) => el("input", { type: "checkbox", checked: picked().includes(name), "aria-label": `Select ${name}`,
    onchange: ({ target }) => address.change({ pick: picked().filter((other) => other !== name).concat(target.checked ? name : []) }) });
  node.update = (runs, query) => {
    const columns = trialColumns(runs);
    const varied = Object.keys(runs[0]?.varied ?? {});
    const sort = query.get("sort") ?? varied[0] ?? "-updated";
    const [key, sign] = [sort.replace("-", ""), sort.startsWith("-") ? -1 : 1];
    const words = (query.get("q") ?? "").toLowerCase().split(/\s+/);
    const shown = runs.filter((run) => words.every((word) => `${run.name} ${run.state} ${run.health}`.toLowerCase().includes(word)));
    const order = (a, b) => {
      if (typeof a === "number" && typeof b === "number") return a - b;
      if (Array.isArray(a) && Array.isArray(b)) return a.reduce((decided, part, index) => decided || order(part, b[index]), 0);
      return show.setting(a).localeCompare(show.setting(b), "en", { numeric: true });
    };
    // Jobs at work would swap places at every refresh.
    const value = (run, key) => (key === "updated" && run.state === "running" ? Number.MAX_VALUE : run.varied?.[key] ?? run[key]);
    const by = (key, sign = 1) => (a, b) => (value(a, key) == null) - (value(b, key) == null) || sign * order(value(a, key), value(b, key));
    const orders = [by(key, sign), ...varied.map((other) => by(other)), by("name")];
    shown.sort((a, b) => orders.reduce((decided, next) => decided || next(a, b), 0));
    if (document.activeElement !== search) search.value = query.get("q") ?? "";
    compare.textContent = picked().length ? `Compare ${picked().length}` : "Select runs to compare";
    compare.disabled = picked().length < 2;
    count.textContent = `${shown.length} of ${runs.length}`;
    const canCompare = !(compare.hidden = Boolean(report?.is_one_page));
    fill(head, canCompare && el("th"), columns.map(([column, title, kind]) => el("th", { class: kind },
      el("button", { type: "button", onclick: () => address.change({ sort: (address.query.get("sort") ?? varied[0]) === column ? `-${column}` : column }) },
        title, column === key && (sign > 0 ? " ↑" : " ↓")))));
    // Row by row, so that a live run does not take the click that was meant for another.
    while (body.children.length > shown.length) body.lastChild.remove();
    shown.forEach((run, index) => fill(body.children[index] ?? body.appendChild(el("tr")),
      canCompare && el("td", {}, pick(run.name)), columns.map(([, , kind, cell]) => el("td", { class: kind }, cell(run)))));
  };
  return node;
}

const emptyState = (title, words, command) =>
  el("div", { class: "card empty" }, el("h1", {}, title), el("p", { class: "soft" }, words), el("pre", {}, command));

function runsView(main) {
  const [empty, table] = [el("div"), runTable()];
  main.append(empty, table);
  return ({ root, runs }, query) => {
    const command = root.endsWith("/runs") ? "widthwise train" : `widthwise train run.root='${root.replaceAll("'", "'\\''")}'`;
    fill(empty, !runs.length && emptyState("No runs yet", `Start one in ${root}, and it will appear here.`, command));
    table.hidden = !runs.length;
    table.update(runs, query);
  };
}

function studiesView(main) {
  return ({ studies }) => fill(main, studies.length
    ? studies.map((study) => el("section", { class: "card" },
      el("div", { class: "row" }, el("a", { href: address.to("study", { name: study.name }) }, el("b", {}, study.name)), badge(study.kind), study.state !== study.kind && badge(study.outcome ?? study.state)),
      el("p", {}, prose(study.finding))))
    : emptyState("No studies yet", "A study is many runs and one answer. This one finds your learning rate.", "widthwise sweep"));
}

function eventLine(event) {
  const line = [el("span", { class: "step" }, `step ${show.whole(event.step)}`), badge(event.kind), prose(event.message.replace(/^spike: /, ""))];
  if (event.kind === "sample") return el("details", {}, el("summary", {}, line), el("pre", {}, event.prompt + event.sample));
  if (event.kind !== "spike") return el("div", { id: `event-${event.index}` }, line);
  const growth = (layer) => `${layer.layer} (${layer.growth == null ? "not finite" : `${show.short(layer.growth)}x its usual`})`;
  return el("details", { id: `event-${event.index}` }, el("summary", {}, line),
    el("h3", {}, "What was done"), paragraphs(event.done),
    el("h3", {}, "The text with the highest loss"),
    (event.sequences ?? []).map((one) => [el("p", { class: "soft" }, `${one.source}, loss ${show.loss(one.loss)}`), el("pre", {}, one.excerpt)]),
    el("h3", {}, "The gradients that grew most"), el("p", {}, (event.layers ?? []).map(growth).join(", ")));
}

const settingsTable = (header, rows, kind = "") => el("div", { class: "scroll" }, el("table", { class: `settings ${kind}` },
  header && el("thead", {}, el("tr", {}, header.map((cell) => el("th", {}, cell)))),
  el("tbody", {}, rows.map(([key, ...values]) => el("tr", {}, el("td", { class: "soft" }, key), distinctly(values).map((text) => el("td", {}, text)))))));

// Rows of a label, a value and a long reason, which a phone shows under the value. A check's value is its status.
const reasonsTable = (rows, kind) => el("div", { class: "reasons" }, rows.map(([label, value, reason]) =>
  el("div", { class: kind }, el("b", {}, label), el("span", {}, kind === "check" ? badge(value) : value), el("span", { class: "soft" }, prose(reason)))));

const factList = (facts) => Object.entries(facts).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)));

// Whether a branch has helped, with ways to look closer.
function branchCard({ run, gain, family }) {
  const before = Math.max(0, run.parent_step - 0.5 * (run.steps - run.parent_step));
  const closer = address.to("run", { name: run.name, from: before, to: run.steps });
  const both = family.parent && address.to("compare", [["run", family.parent], ["run", run.name]]);
  return el("section", { class: "card gain" }, el("p", {}, gain),
    el("div", { class: "row" }, both && el("a", { href: both }, "Compare with its parent"), el("a", { href: closer }, "Zoom to the branch")));
}

function runView(main) {
  const [title, verdict, facts] = [el("div", { class: "row" }), el("div"), el("dl", { class: "card facts" })];
  const [controls, grid, events, more] = [chartControls(), el("div", { class: "charts" }), el("div", { class: "events" }), el("div")];
  const [gain, sample, settings] = [el("div"), el("div"), el("div")];
  main.append(title, verdict, gain, facts, controls, grid, el("section", { class: "card" }, el("h2", {}, "Events"), more, events), sample, settings);
  let opened = null;
  return (view, query) => {
    const { run } = view;
    fill(title, el("h1", {}, run.name), badge(run.state), run.slurm_id && el("span", { class: "soft" }, `Slurm job ${run.slurm_id}`),
      run.parent && el("span", { class: "soft" }, "branched from ", view.family.parent ? runLink(view.family.parent) : run.parent, ` at step ${show.whole(run.parent_step)}`),
      view.family.study && el("span", { class: "soft" }, "target of ", studyLink(view.family.study)),
      view.family.branches.map((one) => el("span", { class: "soft" }, "branch ", runLink(one.name), ` at step ${show.whole(one.step)}`)));
    fill(verdict, el("section", { class: `card verdict ${view.verdict.tone}` },
      el("h2", {}, prose(view.verdict.headline)), paragraphs(view.verdict.details)));
    fill(gain, view.gain && branchCard(view));
    fill(facts, factList({
      Progress: show.share(run.progress), Step: show.whole(run.step), Tokens: show.short(run.tokens), Loss: show.loss(run.loss),
      Validation: show.loss(run.val_loss), "Tokens per second": show.short(run.tokens_per_s), MFU: show.share(run.mfu),
      "Time left": show.time(run.seconds_left), "Learning rate": show.rate(run.lr), Parameters: show.short(run.parameters),
    }));
    controls.update(query);
    drawCharts(grid, view.charts, query);
    const open = [...events.querySelectorAll("[open][id]")].map((node) => node.id);
    fill(more, view.earlier_events > 0 && el("p", { class: "soft" }, `${show.whole(view.earlier_events)} earlier ones are in events.jsonl.`));
    fill(events, view.events.map(eventLine));
    for (const id of open) document.getElementById(id)?.setAttribute("open", "");
    if (opened !== (opened = query.get("event"))) {
      const node = document.getElementById(`event-${opened}`);
      node?.setAttribute("open", "");
      node?.scrollIntoView({ block: "center" });
    }
    fill(sample, run.sample && el("section", { class: "card" }, el("h2", {}, "Sample"), el("pre", {}, el("b", {}, run.prompt), run.sample)));
    fill(settings, el("details", { class: "card" }, el("summary", {}, el("b", {}, "Config")), settingsTable(null, Object.entries(view.config))));
  };
}

// The best is the lowest final validation loss. A run that has not finished, or is dead, has none to compare.
// Losses of different validation text are not ranked at all.
function outcomes(runs, configs, measures, hidden) {
  const ended = runs.filter((run) => run.state === "finished" && run.val_loss != null && run.verdict?.tone !== "bad");
  const areComparable = new Set(ended.map((run) => measures[run.name]?.of ?? run.name)).size < 2;
  const best = areComparable && ended.sort((a, b) => a.val_loss - b.val_loss)[0];
  const caution = "These losses are of different validation text, tokens or weights, so none is called best. `widthwise compare RUN RUN` scores runs on one set.";
  const when = (run) => measures[run.name]?.step != null ? `at step ${show.whole(measures[run.name].step)}` : "so far";
  const header = ["Show", "Run", "State", "Health", "Peak learning rate", "Step", "Final loss"];
  const row = (run) => [
    el("input", { type: "checkbox", checked: !hidden.includes(run.name), "aria-label": `Show ${run.name}`, onchange: () => toggleRun(run.name) }),
    runLink(run.name), badge(run.state), healthOf(run),
    [show.rate(run.lr), run.lr !== configs[run.name]["optim.lr"] && el("span", { class: "soft" }, ` (lowered from ${show.rate(configs[run.name]["optim.lr"])})`)],
    show.whole(run.step),
    [show.loss(run.val_loss), " ", run === best && badge("best"), run.state !== "finished" && run.val_loss != null && el("span", { class: "soft" }, when(run))],
  ];
  const cell = (tag) => (content, index) => el(tag, { class: header[index] === "Step" && "wide" }, content);
  return el("div", { class: "scroll" }, el("table", { class: "outcomes" }, el("thead", {}, el("tr", {}, header.map(cell("th")))),
    el("tbody", {}, runs.map((run) => el("tr", {}, row(run).map(cell("td")))))),
    !areComparable && el("p", { class: "soft" }, prose(caution)));
}

function compareView(main) {
  const [title, controls, grid] = [el("div"), chartControls(), el("div", { class: "charts pairs" })];
  const [results, differences] = [el("section", { class: "card" }), el("section", { class: "card" })];
  main.append(title, results, controls, grid, differences);
  return ({ charts, configs, measures, damaged, runs }, query) => {
    const names = query.getAll("run").filter((name) => Object.hasOwn(configs, name));
    const listed = names.flatMap((name) => runs.filter((run) => run.name === name));
    fill(results, el("h2", {}, "How they did, by validation loss"), outcomes(listed, configs, measures, query.getAll("hide")));
    const keys = Object.keys(configs[names[0]] ?? {}).filter((key) => !key.startsWith("run."));
    const rows = keys.map((key) => [key, ...names.map((name) => configs[name][key])])
      .filter(([, ...values]) => new Set(distinctly(values)).size > 1);
    const links = names.map((name) => runLink(name));
    fill(title, el("h1", {}, `Comparing ${names.length} runs`),
      Object.entries(damaged).map(([name, why]) => el("p", { class: "soft" }, `${name} is left out: ${why}`)));
    fill(differences, el("h2", {}, "How their configs differ"),
      rows.length ? settingsTable(["", ...links], rows) : el("p", { class: "soft" }, "They are the same."));
    controls.update(query);
    drawCharts(grid, charts, query, listed.filter((run) => run.verdict?.tone === "bad").map((run) => run.name));
  };
}

function studyView(main) {
  const [title, answer, targets] = [el("div", { class: "row" }), el("section", { class: "card verdict" }), el("div")];
  const [progress, numbers, details, file, table] = [el("dl", { class: "card facts progress" }), el("div"), el("div"), el("div"), runTable()];
  const pictures = ["figure", "sweep_figure"].map((key) => [key, el("section", { class: "card" }, el("div"))]);
  main.append(title, answer, targets, progress, ...pictures.map(([, card]) => card), numbers, details, table, file);
  return (view, query) => {
    const { kind, state, answered, finding, command, parent, trained = [], table: rows, runs } = view;
    fill(title, el("h1", {}, query.get("name")), badge(kind), badge(view.outcome ?? state),
      parent && el("span", {}, "of ", runLink(parent)), trained.map((name) => el("span", {}, "target ", runLink(name))));
    answer.className = `card verdict ${answered || state === "running" ? "" : view.outcome === "failed" ? "bad" : "warn"}`;
    fill(answer, el("h2", {}, prose(finding[0])), paragraphs(finding.slice(1)), command && el("pre", {}, command));
    fill(targets, view.targets_in_words?.length > 0 && el("section", { class: "card gain" }, paragraphs(view.targets_in_words)));
    fill(progress, factList(view.progress ?? {}));
    fill(numbers, rows && el("section", { class: "card" },
      view.has_reasons ? reasonsTable(rows.slice(1), kind) : settingsTable(rows[0], rows.slice(1), "results")));
    const labelled = Object.entries(view.facts);
    fill(details, labelled.length > 0 && el("section", { class: "card" }, settingsTable(null, labelled)));
    fill(file, view.target_file && el("details", { class: "card" },
      el("summary", {}, el("b", {}, view.target_file.name)), el("pre", {}, view.target_file.text)));
    for (const [key, card] of pictures) {
      card.hidden = !view[key];
      if (view[key]) drawStudy(card.firstChild, view[key]);
    }
    table.hidden = !runs.length;
    table.update(runs, query);
  };
}
