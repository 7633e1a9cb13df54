// The matrix, its filters and the view of one case. The data is that of payload.py.
// The address holds the state: #q=&status=&column=&group= for the filters, and #case=&impl= for a case.

const PAGE_ROWS = 100;
const FAILING = ["fail", "error", "crash", "timeout"];
const FILTERS = ["q", "status", "column", "group"];

const byId = (id) => document.getElementById(id);
const [filters, matrix, dialog] = ["filters", "matrix", "detail"].map(byId);
const count = (number) => number.toLocaleString("en");

async function inflate(packed) {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i); // Uint8Array.from is far slower.
  const source = new ReadableStream({ start: (stream) => (stream.enqueue(bytes), stream.close()) });
  return new Response(source.pipeThrough(new DecompressionStream("deflate"))).json();
}

const data = await inflate(byId("cells").textContent);
for (const [column, impl] of data.impls.entries()) Object.assign(impl, { column, ratios: impl.ratios.split(" ") });

const stateOf = (impl, row) => data.states[impl.states.charCodeAt(row) - 97];
const view = { rows: [], impls: [], page: 0 };

let stored; // The chunks, and where each cell is among them. Opened on first use.
async function detailOf(impl, row) {
  stored ??= (async () => {
    const [places, ...chunks] = byId("chunks").textContent.split(" ");
    return { chunks, places: new Map((await inflate(places)).map((cell, place) => [cell, place])) };
  })();
  const { chunks, places } = await stored;
  const place = places.get(row * data.impls.length + impl.column);
  return place === undefined ? null : (await inflate(chunks[Math.floor(place / data.chunk)]))[place % data.chunk];
}

function caseAddress(row, impl) {
  const address = new URLSearchParams({ case: printable(data.cases[row]) });
  if (impl) address.set("impl", printable(impl.name));
  return `#${address}`;
}

// Filters

function offerChoices() {
  const offer = (name, value, text) => filters.elements[name].append(element("option", { value }, text));
  const present = data.states.filter((_, i) => data.impls.some((impl) => impl.states.includes(String.fromCharCode(97 + i))));
  if (present.some((state) => FAILING.includes(state))) offer("status", "failing", "any failure");
  for (const state of present) offer("status", state, state);
  for (const impl of data.impls) offer("column", impl.column + 1, impl.label);
  for (const [i, headline] of data.groups.entries()) offer("group", i + 1, `${i + 1}. ${headline.slice(0, 90)}`);
}

function applyFilters() {
  const { q, status, column, group } = Object.fromEntries(new FormData(filters));
  const words = q.toLowerCase().split(/\s+/).filter((word) => word && word !== "!");
  const hasWords = (id) => words.every((word) => (word[0] === "!" ? !id.includes(word.slice(1)) : id.includes(word)));
  const states = status === "failing" ? FAILING : [status];
  const fits = (impl, row) => (!status || states.includes(stateOf(impl, row))) && (!group || impl.groups[row] === +group);
  view.impls = column ? [data.impls[column - 1]] : data.impls;
  view.rows = [];
  for (const [row, id] of data.cases.entries()) {
    if (hasWords(id) && (!(status || group) || view.impls.some((impl) => fits(impl, row)))) view.rows.push(row);
  }
  showPage(0);
}

function setFilters(address) {
  for (const name of FILTERS) {
    const field = filters.elements[name];
    field.value = address.get(name) ?? "";
    if (field.selectedIndex === -1) field.value = "";
  }
  applyFilters();
}

function recordFilters() {
  const address = new URLSearchParams([...new FormData(filters)].filter(([, value]) => value));
  history.replaceState(null, "", `#${String(address) || "cases"}`);
}

// The matrix

function cell(impl, row) {
  const state = stateOf(impl, row);
  const ratio = impl.ratios[row] && element("span", { class: "ratio" }, impl.ratios[row]);
  const link = element("a", { href: caseAddress(row, impl), tabindex: -1 }, state, " ", ratio);
  return element("td", { class: state.replace(" ", "-") }, link);
}

function showPage(page) {
  view.page = page;
  const [first, total] = [page * PAGE_ROWS, view.rows.length];
  const rows = view.rows.slice(first, first + PAGE_ROWS);
  const titles = ["Case", ...view.impls.map((impl) => impl.label)];
  matrix.tHead.replaceChildren(element("tr", {}, titles.map((title) => element("th", { scope: "col" }, title))));
  matrix.tBodies[0].replaceChildren(
    ...rows.map((row) => {
      const name = element("th", { scope: "row" }, element("a", { href: caseAddress(row), tabindex: -1 }, data.cases[row]));
      return element("tr", {}, name, view.impls.map((impl) => cell(impl, row)));
    }),
  );
  matrix.querySelector("a")?.setAttribute("tabindex", 0);
  matrix.parentElement.scrollTop = 0;
  byId("shown").textContent = total ? `${count(first + 1)}-${count(first + rows.length)} of ${count(total)}` : "No case matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_ROWS >= total;
}

/** `place` counts among the filtered rows, on whichever page. The matrix is one stop for the Tab key. */
function focusCell(place, column) {
  place = Math.max(0, Math.min(place, view.rows.length - 1));
  if (Math.floor(place / PAGE_ROWS) !== view.page) showPage(Math.floor(place / PAGE_ROWS));
  const { cells } = matrix.tBodies[0].rows[place % PAGE_ROWS];
  const link = cells[Math.max(0, Math.min(column, cells.length - 1))].firstChild;
  matrix.querySelector("a[tabindex='0']").tabIndex = -1;
  link.tabIndex = 0;
  link.focus();
}

function moveByKey(event) {
  const here = event.target.closest("tbody td, tbody th");
  const move = {
    ArrowUp: [-1, 0],
    ArrowDown: [1, 0],
    ArrowLeft: [0, -1],
    ArrowRight: [0, 1],
    PageUp: [-PAGE_ROWS, 0],
    PageDown: [PAGE_ROWS, 0],
    Home: [-Infinity, 0],
    End: [Infinity, 0],
  }[event.key];
  if (!here || !move || event.altKey || event.metaKey) return;
  event.preventDefault();
  focusCell(view.page * PAGE_ROWS + here.parentElement.sectionRowIndex + move[0], here.cellIndex + move[1]);
}

// One case

function figures(values) {
  const figure = (value) => (value === null ? "not finite" : Number(value.toPrecision(6)));
  return Object.entries(values ?? {}).map(([name, value]) => `${name.replace("_", " ")} ${figure(value)}`).join(", ");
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

async function resultCard(impl, row) {
  const [state, group, found] = [stateOf(impl, row), impl.groups[row], await detailOf(impl, row)];
  const result = found ?? {};
  const labelOf = (name) => data.impls.find((other) => other.name === name)?.label ?? name;
  const differences = Object.entries(result.differences ?? {}).map(([name, each]) => `${labelOf(name)}: ${figures(each)}`);
  const facts = [
    ["Reason", result.reason],
    ["Error/bound", figures(result.ratios) || impl.ratios[row]],
    ["Error", figures(result.metrics)],
    ["Would also pass", result.blind_spots?.join(", ")],
    ["In the ledger", result.fixed],
    ["Notes", result.notes?.join("; ")],
    ["Backend", result.backend],
    ["Group", !found && group && data.groups[group - 1]],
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
      group > 0 && element("a", { href: `#group=${group}` }, `group ${group}`),
      result.cause && element("code", { class: "faint" }, result.cause),
    ),
    result.diagnosis && element("pre", { class: "diagnosis" }, result.diagnosis),
    element("dl", {}, facts.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])),
    fold("Differences from the others", differences.join("\n")),
    fold("What it printed", result.output),
    commands(impl, row, state),
  );
  const map = result.error_map && drawMap(element("figure", { class: "map" }), result.error_map, impl.tiles);
  return element("article", { class: `card ${FAILING.includes(state) ? "" : "neutral"}` }, story, map);
}

async function showCase(id, implName) {
  const exact = data.cases.indexOf(id);
  const row = exact >= 0 ? exact : data.cases.findIndex((each) => printable(each) === id);
  const chosen = data.impls.find((impl) => printable(impl.name) === implName);
  let cards = [element("p", {}, "This run has no such case.")];
  if (row >= 0) {
    if (!view.rows.includes(row)) setFilters(new URLSearchParams());
    // From elsewhere on the page, the reader keeps their place; from outside, they land on the row.
    if (document.activeElement === document.body || matrix.contains(document.activeElement)) {
      focusCell(view.rows.indexOf(row), view.impls.indexOf(chosen) + 1);
    }
    const rank = (impl) => (impl === chosen ? 0 : FAILING.includes(stateOf(impl, row)) ? 1 : 2);
    cards = await Promise.all([...data.impls].sort((a, b) => rank(a) - rank(b)).map((impl) => resultCard(impl, row)));
  }
  byId("detail-title").textContent = printable(id);
  byId("detail-body").replaceChildren(...cards);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

async function followAddress() {
  const fragment = location.hash.slice(1);
  const address = new URLSearchParams(fragment);
  // A bare id is a link to its case too.
  const id = address.get("case") ?? (data.cases.includes(fragment) ? fragment : null);
  if (id !== null) return showCase(id, address.get("impl"));
  dialog.close();
  if (FILTERS.some((name) => address.has(name))) {
    setFilters(address);
    byId("cases").scrollIntoView();
    matrix.querySelector("a")?.focus({ preventScroll: true });
  }
}

filters.addEventListener("input", () => (applyFilters(), recordFilters()));
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("reset", () => (setFilters(new URLSearchParams()), recordFilters()));
filters.elements.q.addEventListener("keydown", (event) => {
  if (["Enter", "ArrowDown"].includes(event.key) && view.rows.length) {
    event.preventDefault();
    focusCell(0, 0);
  }
});
byId("previous").addEventListener("click", () => showPage(view.page - 1));
byId("next").addEventListener("click", () => showPage(view.page + 1));
matrix.addEventListener("keydown", moveByKey);
dialog.addEventListener("close", () => dialog.open || recordFilters());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
addEventListener("hashchange", followAddress);
// A link to the address that is already current fires no hashchange.
addEventListener("click", (event) => event.target.closest("a")?.href === location.href && followAddress());
addEventListener("keydown", (event) => {
  if (event.key === "/" && !dialog.open && event.target !== filters.elements.q) {
    event.preventDefault();
    filters.elements.q.focus();
  }
});

offerChoices();
byId("loading").hidden = true;
byId("browser").hidden = false;
applyFilters();
await followAddress();
