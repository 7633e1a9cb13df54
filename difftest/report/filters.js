// The form that chooses the matrix's cases and implementations.

const FILTERS = ["q", "status", "column", "group", "feature"];
const SEVERAL_STATES = { checked: ["pass", "fail", "known"], failing: FAILING, skipped: ["unsupported", "inconclusive", "compiled"] };

const filters = byId("filters");

function offerChoices() {
  const offer = (name, value, text) => filters.elements[name].append(element("option", { value }, text));
  const present = data.states.filter((_, i) => data.impls.some((impl) => impl.states.includes(String.fromCharCode(97 + i))));
  for (const [value, text] of Object.entries({ checked: "checked", failing: "any failure", skipped: "any skip" })) {
    if (present.some((state) => SEVERAL_STATES[value].includes(state))) offer("status", value, text);
  }
  for (const state of present) offer("status", state, state);
  for (const impl of data.impls) offer("column", impl.column + 1, impl.label);
  for (const [i, headline] of data.groups.entries()) offer("group", i + 1, `${i + 1}. ${headline.slice(0, 90)}`);
  for (const name of Object.keys(data.features)) offer("feature", name, name);
}

/** The filters that are set, as in an address. */
const chosenFilters = () => new URLSearchParams([...new FormData(filters)].filter(([, value]) => value));

function fillFilters(address) {
  for (const name of FILTERS) {
    const field = filters.elements[name];
    field.value = address.get(name) ?? "";
    if (field.selectedIndex === -1) field.value = "";
  }
}

/** A word begins where a part of the id does. If it ends in a digit it ends there too, so `sq1` is not in `sq128`. */
function wordTest(word) {
  const escaped = word.replace(/[^\w-]/g, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
  return new RegExp(`${/^[a-z0-9]/.test(word) ? "(?:^|[-_])" : ""}${escaped}${/\d$/.test(word) ? "(?:$|[-_])" : ""}`);
}

/** Returns a test of a case's row, from a condition or from words of an id. */
async function searchTest(text) {
  if (/[=<>()[\]'"%*#]|(^|\s)(and|or|not|in)(\s|$)/.test(text)) return parseCondition(text, await caseKeys());
  const tests = [];
  for (const word of text.toLowerCase().split(/\s+/).filter((word) => word && word !== "!")) {
    const bare = word.replace(/^!/, "");
    const pattern = wordTest(bare);
    // A word that is a condition by itself, such as `window`, may be spelt otherwise in an id, or not at all.
    const test = data.switches.includes(bare) ? parseCondition(bare, await caseKeys()) : (row) => pattern.test(data.cases[row]);
    tests.push(word === bare ? test : (row) => !test(row));
  }
  return (row) => tests.every((test) => test(row));
}

/** The rows and implementations that the form chooses, and what is wrong with its condition, if anything. */
async function filtered() {
  const { q, status, column, group, feature } = Object.fromEntries(new FormData(filters));
  const impls = column ? [data.impls[column - 1]] : data.impls;
  const states = SEVERAL_STATES[status] ?? [status];
  const fits = (impl, row) => (!status || states.includes(stateOf(impl, row))) && (!group || impl.groups[row] === +group);
  try {
    const tests = [await searchTest(q.trim())];
    if (feature) tests.unshift(featureTest(feature));
    if (status || group) tests.unshift((row) => impls.some((impl) => fits(impl, row)));
    return { impls, rows: [...data.cases.keys()].filter((row) => tests.every((test) => test(row))), problem: "" };
  } catch (error) {
    if (!(error instanceof ConditionError)) throw error;
    return { impls, rows: [], problem: `Not a condition: ${error.message}.` };
  }
}
