// The dialog that shows one case, with every implementation's result.

const dialog = byId("detail");

function figures(values) {
  const figure = (value) => (value === null ? "not finite" : Number(value.toPrecision(6)));
  return Object.entries(values ?? {}).map(([name, value]) => `${name.replaceAll("_", " ")} ${figure(value)}`).join(", ");
}

/** An `exact_` figure ignores declared design choices. Without any, it only repeats the plain one. */
function distinctMetrics(metrics) {
  const repeats = ([name, value]) => name.includes("exact_") && metrics[name.replace("exact_", "")] === value;
  return Object.fromEntries(Object.entries(metrics).filter((entry) => !repeats(entry)));
}

function commands(impl, row, state) {
  const id = data.cases[row];
  if (!/^\w[\w.+-]*$/.test(id) || state === "not planned") return [];
  const options = state === "timeout" ? impl.timeoutOptions : impl.options;
  return ["run", ...(FAILING.includes(state) ? ["shrink"] : [])].map((verb) => {
    const line = element("pre", { class: "command" }, `difftest ${verb} --case ${id} ${options}`);
    return addCopyButton(element("div", { class: "copyable" }, line));
  });
}

/** A pair's difference is stored with the one that ran later, so both results are asked. */
function differences(impl, results) {
  return data.impls.flatMap((other) => {
    const found = results[impl.column]?.differences?.[other.name] ?? results[other.column]?.differences?.[impl.name];
    return found ? [`${other.label}: ${figures(found)}`] : [];
  });
}

function resultCard(impl, row, results) {
  const [state, group, found] = [stateOf(impl, row), impl.groups[row], results[impl.column]];
  const result = found ?? {};
  const facts = [
    ["Reason", result.reason],
    ["Error/bound", figures(result.ratios) || impl.ratios[row]],
    ["Error", figures(distinctMetrics(result.metrics ?? {}))],
    ["Time", result.timing && `${Number(result.timing.median_ms.toPrecision(4))} ms`],
    ["Would also pass", result.blind_spots?.join(", ")],
    ["Was a known failure", result.fixed],
    ["Notes", result.notes?.join("; ")],
    ["Backend", result.backend],
    ["Failure", !found && group && data.groups[group - 1]],
    ["Details", !found && !["missing", "not planned"].includes(state) && "left out to keep the page small; see results.jsonl"],
  ].filter(([, value]) => value);
  const fold = (title, text) => text && element("details", {}, element("summary", {}, title), element("pre", {}, text));
  const story = element(
    "div",
    { class: "story" },
    element(
      "p",
      { class: "tags" },
      element("span", { class: `badge ${state.replace(" ", "-")}` }, state),
      element("strong", {}, impl.label),
      group > 0 && element("a", { href: `#group=${group}` }, "all cases that fail this way"),
      result.cause && element("code", { class: "faint" }, result.cause),
    ),
    result.diagnosis && element("pre", { class: "diagnosis" }, result.diagnosis),
    element("dl", {}, facts.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])),
    fold("Differences from the others", differences(impl, results).join("\n")),
    fold("What it printed", result.output),
    commands(impl, row, state),
  );
  const map = result.error_map && drawMap(element("figure", { class: "map" }), result.error_map, impl.tiles);
  return element("article", { class: `card ${FAILING.includes(state) ? "" : "neutral"}` }, story, map);
}

async function showCase(id, implName, mayTurnPage) {
  const exact = data.cases.indexOf(id);
  const row = exact >= 0 ? exact : data.cases.findIndex((each) => printable(each) === id);
  const chosen = data.impls.find((impl) => printable(impl.name) === implName);
  let cards = [element("p", {}, "This run has no such case.")];
  if (row >= 0) {
    // From elsewhere on the page, the reader keeps their place; from outside, they land on the row.
    const inMatrix = document.activeElement === document.body || matrix.contains(document.activeElement);
    const place = view.rows.indexOf(row);
    const reachable = place >= 0 && (mayTurnPage || Math.floor(place / PAGE_ROWS) === view.page);
    if (inMatrix && reachable) focusCell(place, view.impls.indexOf(chosen) + 1);
    const results = await Promise.all(data.impls.map((impl) => detailOf(impl, row)));
    const rank = (impl) => (impl === chosen ? 0 : FAILING.includes(stateOf(impl, row)) ? 1 : 2);
    cards = [...data.impls].sort((a, b) => rank(a) - rank(b)).map((impl) => resultCard(impl, row, results));
  }
  byId("detail-title").textContent = printable(id);
  byId("detail-body").replaceChildren(...cards);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}
