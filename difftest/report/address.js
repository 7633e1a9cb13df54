// Keeps the filters, the matrix's page and the open case in the address, and follows it.
// A link that names only a section or a case keeps the filters, and they are added to its address.

let applied; // the filters that the matrix shows
let latest = 0;

async function applyFilters() {
  const [wanted, turn] = [String(chosenFilters()), ++latest];
  if (wanted === applied) return;
  const found = await filtered();
  if (turn !== latest) return;
  Object.assign(view, found);
  applied = wanted;
  showPage(0);
}

function matrixAddress() {
  const address = chosenFilters();
  if (view.page) address.set("page", view.page + 1);
  return String(address);
}

const remember = (fragment) => history.replaceState({ matrix: matrixAddress() }, "", fragment);
const recordMatrix = () => remember(`#${matrixAddress() || "cases"}`);

async function followAddress() {
  const fragment = location.hash.slice(1);
  const address = new URLSearchParams(fragment);
  const namesFilters = [...FILTERS, "page"].some((name) => address.has(name));
  const wanted = namesFilters ? address : new URLSearchParams(history.state?.matrix ?? matrixAddress());
  const isNew = !history.state;
  fillFilters(wanted);
  await applyFilters();
  const page = (parseInt(wanted.get("page")) || 1) - 1;
  if (page !== view.page) showPage(page);
  // A bare id is a link to its case too.
  const id = address.get("case") ?? (data.cases.includes(fragment) ? fragment : null);
  if (id !== null) {
    const ofCase = new URLSearchParams({ case: id, ...(address.has("impl") && { impl: address.get("impl") }) });
    const shown = showCase(id, address.get("impl"), isNew && !address.has("page"));
    remember(`#${[matrixAddress(), ofCase].filter(String).join("&")}`);
    return shown;
  }
  const section = byId(address.get("at") ?? fragment);
  remember(section && matrixAddress() ? `#${matrixAddress()}&at=${section.id}` : location.href);
  dialog.close();
  if (isNew && section) section.scrollIntoView();
  else if (isNew && namesFilters) showMatrix();
}

function showMatrix() {
  byId("cases").scrollIntoView();
  matrix.querySelector("a")?.focus({ preventScroll: true });
}

async function changeFilters() {
  await applyFilters();
  recordMatrix();
}

filters.addEventListener("input", changeFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("reset", () => (fillFilters(new URLSearchParams()), changeFilters()));
filters.elements.q.addEventListener("keydown", (event) => {
  if (["Enter", "ArrowDown"].includes(event.key) && view.rows.length) {
    event.preventDefault();
    focusCell(0, 0);
  }
});
byId("previous").addEventListener("click", () => (showPage(view.page - 1), recordMatrix()));
byId("next").addEventListener("click", () => (showPage(view.page + 1), recordMatrix()));
matrix.addEventListener("keydown", (event) => {
  const page = view.page;
  moveByKey(event);
  if (page !== view.page) recordMatrix();
});
// After Back, the address has already moved on.
dialog.addEventListener("close", () => !dialog.open && /[#&]case=/.test(location.hash) && recordMatrix());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
addEventListener("hashchange", followAddress);
// A link to the address that is already current fires no hashchange.
addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link?.href === location.href && link.hash.includes("=")) setTimeout(showMatrix);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !dialog.open && event.target !== filters.elements.q) {
    event.preventDefault();
    filters.elements.q.focus();
  }
});

offerChoices();
byId("loading").hidden = true;
byId("browser").hidden = false;
await followAddress();
