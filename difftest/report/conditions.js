// The conditions of a known failure's `when`, with the meaning that spec/predicate.py gives them.
// A key that is off is null. Arithmetic on it, or by zero, gives NaN, for which no comparison holds.

class ConditionError extends Error {}

const TOKEN = /\s*(?:(0[xob][\da-f_]+|\d[\d_]*\.?\d*(?:e[-+]?\d+)?|\.\d+)|([a-z_]\w*)|'([^']*)'|"([^"]*)"|(==|!=|<=|>=|\/\/|\S))/giy;
const WORDS = ["and", "or", "not", "in"];
const MOST_TOKENS = 2000;

function tokens(text) {
  const found = [...text.replace(/#.*/g, "").matchAll(TOKEN)];
  if (found.length > MOST_TOKENS) throw new ConditionError("it is too long");
  return found.map(([whole, number, name, single, double]) => {
    const text = whole.trim();
    if (number) return { text, constant: Number(number.replaceAll("_", "")) };
    if ((single ?? double) !== undefined) return { text, constant: single ?? double };
    return name && !WORDS.includes(name) ? { text, name } : { text };
  });
}

const truth = (value) => Boolean(Array.isArray(value) ? value.length : value);
const isText = (value) => typeof value === "string";

function equal(a, b) {
  if (Array.isArray(a) || Array.isArray(b)) return a?.length === b?.length && [...a].every((x, i) => equal(x, b[i]));
  return isText(a) || isText(b) ? a === b : Number(a) === Number(b);
}

const contains = (a, b) => (Array.isArray(b) ? b.some((item) => equal(a, item)) : isText(b) && isText(a) && b.includes(a));
const ordering = (test) => (a, b) => a !== null && b !== null && test(a, b);
const COMPARISONS = {
  "==": equal,
  "!=": (a, b) => !equal(a, b),
  "<": ordering((a, b) => a < b),
  "<=": ordering((a, b) => a <= b),
  ">": ordering((a, b) => a > b),
  ">=": ordering((a, b) => a >= b),
  in: contains,
  "not in": (a, b) => !contains(a, b),
};

function remainder(a, b) {
  const rest = a % b;
  return rest && rest < 0 !== b < 0 ? rest + b : rest;
}

const SUMS = { "+": (a, b) => a + b, "-": (a, b) => a - b };
const PRODUCTS = { "*": (a, b) => a * b, "%": remainder, "//": (a, b) => Math.round((a - remainder(a, b)) / b) };

/** A parser with Python's precedence. Each node has `at`, from a case's row to its value. */
class ConditionParser {
  constructor(text, table) {
    Object.assign(this, { rest: tokens(text).reverse(), table });
  }

  take(...texts) {
    return texts.includes(this.rest.at(-1)?.text) ? this.rest.pop().text : null;
  }

  unexpected() {
    const next = this.rest.at(-1)?.text;
    if (next === "=") throw new ConditionError("compare with ==");
    throw new ConditionError(next ? `${next} is not expected there` : "it is unfinished");
  }

  whole() {
    const node = this.either();
    if (this.rest.length) this.unexpected();
    return this.test(node).at;
  }

  /** A constant in the place of a test would always hold, as in `head_dim == 128 or 256`. */
  test(node) {
    if ("constant" in node) throw new ConditionError(`${node.text} is not a test. For several values, use in [a, b]`);
    return node;
  }

  joined(word, operand, quantifier) {
    const nodes = [operand()];
    while (this.take(word)) nodes.push(operand());
    if (nodes.length === 1) return nodes[0];
    nodes.forEach(this.test);
    return { at: (row) => nodes[quantifier]((node) => truth(node.at(row))) };
  }

  either() {
    return this.joined("or", () => this.joined("and", () => this.negation(), "every"), "some");
  }

  negation() {
    if (!this.take("not")) return this.comparison();
    const { at } = this.test(this.negation());
    return { at: (row) => !truth(at(row)) };
  }

  comparison() {
    const [nodes, tests] = [[this.sum()], []];
    for (let sign; (sign = this.take("not", ...Object.keys(COMPARISONS))); ) {
      if (sign === "not") sign = this.take("in") ? "not in" : this.unexpected();
      nodes.push(this.sum());
      tests.push(COMPARISONS[sign]);
      this.respell(nodes.at(-2), nodes.at(-1));
      if (!sign.endsWith("in")) this.respell(nodes.at(-1), nodes.at(-2));
    }
    if (!tests.length) return nodes[0];
    const holds = (test, a, b) => !Number.isNaN(a) && !Number.isNaN(b) && test(a, b);
    return { at: (row) => tests.every((test, i) => holds(test, nodes[i].at(row), nodes[i + 1].at(row))) };
  }

  /** Gives the words that a key is compared with their spelling in the cases, and refuses unknown ones. */
  respell(key, node) {
    if (key.items && node.items && !node.items[0]?.items) key.items.forEach((each, i) => node.items[i] && this.respell(each, node.items[i]));
    else if (node.items) node.items.forEach((item) => this.respell(key, item));
    else if (key.choices?.length && isText(node.constant)) {
      if (key.text === "dtype") node.constant = this.table.spellings.get(node.constant.replace("torch.", "")) ?? node.constant;
      if (!key.choices.includes(node.constant)) throw new ConditionError(`${key.text} is one of ${key.choices.join(", ")}`);
    }
  }

  arithmetic(operations, operand) {
    let left = operand();
    for (let sign; (sign = this.take(...Object.keys(operations))); ) {
      const [a, b, operation] = [left.at, operand().at, operations[sign]];
      left = { at: (row) => operation(Number(a(row) ?? NaN), Number(b(row) ?? NaN)) };
    }
    return left;
  }

  sum() {
    return this.arithmetic(SUMS, () => this.arithmetic(PRODUCTS, () => this.atom()));
  }

  atom() {
    if (this.take("-")) {
      const { at } = this.atom();
      return { at: (row) => -(at(row) ?? NaN) };
    }
    const close = { "(": ")", "[": "]" }[this.take("(", "[")];
    if (close) return this.bracketed(close);
    const token = this.rest.at(-1) ?? {};
    if ("constant" in token) return Object.assign(this.rest.pop(), { at: () => token.constant });
    if (!token.name) this.unexpected();
    return Object.assign(this.rest.pop(), this.key(token.name));
  }

  bracketed(close) {
    const items = [];
    let comma = true;
    while (!this.take(close)) {
      if (!comma) this.unexpected();
      items.push(this.either());
      comma = this.take(",");
    }
    return close === ")" && items.length === 1 && !comma ? items[0] : { items, at: (row) => items.map((item) => item.at(row)) };
  }

  key(name) {
    const { ids, keys } = this.table;
    if (["true", "false"].includes(name.toLowerCase())) return { at: () => name.toLowerCase() === "true" };
    if (name === "id") return { at: (row) => ids[row] };
    if (!keys.has(name)) {
      const near = [...keys.keys()].filter((key) => key.startsWith(name.slice(0, 4)));
      throw new ConditionError(`${name} is no key of a case. ${near.length ? `Try ${near.join(", ")}` : "Put text in quotes"}`);
    }
    const { values, places, choices } = keys.get(name);
    return { choices, at: places ? (row) => values[places[row]] : () => values[0] };
  }
}

/** Returns a test of a case's row. `table` is that of case_keys.py, with the cases' `ids`. */
function parseCondition(text, table) {
  const at = new ConditionParser(text, table).whole();
  return (row) => truth(at(row)) && !table.unreadable.has(row);
}
