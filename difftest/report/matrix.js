// The matrix of cases by implementations, a page at a time.

const PAGE_ROWS = 100;

const matrix = byId("matrix");
const view = { rows: [], impls: [], problem: "", page: 0 };

function caseAddress(row, impl) {
  const address = new URLSearchParams({ case: printable(data.cases[row]) });
  if (impl) address.set("impl", printable(impl.name));
  return `#${address}`;
}

function cell(impl, row) {
  const state = stateOf(impl, row);
  const ratio = impl.ratios[row] && element("span", { class: "ratio" }, impl.ratios[row]);
  const link = element("a", { href: caseAddress(row, impl), tabindex: -1 }, state, " ", ratio);
  return element("td", { class: state.replace(" ", "-"), "data-label": printable(impl.label) }, link);
}

function showPage(page) {
  view.page = page = Math.max(0, Math.min(page, Math.ceil(view.rows.length / PAGE_ROWS) - 1));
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
  const range = `${count(first + 1)}-${count(first + rows.length)} of ${count(total)}`;
  byId("shown").textContent = total ? range : printable(view.problem) || "No case matches";
  byId("shown").className = view.problem && "fail";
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
