// What every page has: error maps, buttons that copy, and the theme.
// Text reaches the document only through `element`, and never as markup.

// text.py has the same list.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]/gu;

function printable(text) {
  return String(text).replace(HIDDEN, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(2)) {
    if (child || child === 0) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Copying

function addCopyButton(box) {
  const source = box.firstElementChild;
  const button = element("button", { type: "button" }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(source);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    document.getElementById("announcer").textContent = button.textContent;
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  box.append(button);
  return box;
}

// Error maps. The format is that of diagnosis/maps.py.

const MAP = { left: 40, top: 14, width: 224, height: 128, strip: 10 };

function levelWords(level) {
  if (level === "0") return "within the bound";
  if (level === "9") return "NaN, infinite or unwritten";
  return level === "8" ? "over 16,384 times the bound" : `up to ${(4 ** level).toLocaleString("en")} times the bound`;
}

function span(noun, first, end) {
  return end - first > 1 ? `${noun} ${first}-${end - 1}` : `${noun} ${first}`;
}

/**
 * Lines of digits as blocks, where a digit stands for `step` of `size` items. One path holds all the blocks
 * of a level, since an element for each block would take seconds. So the tooltip follows the pointer.
 */
function blocks(lines, step, size, top, height, describe) {
  const [unit, tall] = [(MAP.width * step) / size, height / lines.length];
  const paths = {};
  for (const [i, digits] of lines.entries()) {
    for (const { 0: run, 1: level, index } of digits.matchAll(/(\d)\1*/g)) {
      const wide = Math.min(run.length * unit, MAP.width - index * unit);
      paths[level] = `${paths[level] ?? ""}M${MAP.left + index * unit} ${top + i * tall}h${wide}v${tall}h${-wide}z`;
    }
  }
  const title = shape("title", {});
  const group = shape("g", {}, title, Object.entries(paths).map(([level, d]) => shape("path", { class: `level${level}`, d })));
  group.addEventListener("pointermove", ({ clientX, clientY }) => {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(group.getScreenCTM().inverse());
    const [i, j] = [Math.floor((y - top) / tall), Math.floor((x - MAP.left) / unit)];
    if (lines[i]?.[j]) title.textContent = `${describe(j * step, Math.min((j + 1) * step, size), i)}: ${levelWords(lines[i][j])}`;
  });
  return group;
}

/** The multiples of `tile` within `size`, thinned by powers of two to at most `most`. */
function edges(size, tile, most) {
  while (size / tile > most) tile *= 2;
  return Array.from({ length: Math.ceil(size / tile) - 1 }, (_, i) => (i + 1) * tile);
}

function drawMap(figure, map, [tileRows]) {
  const [batch, heads, rows, columns] = map.shape;
  const { left, top, width, strip } = MAP;
  const height = Math.min(MAP.height, Math.max(24, rows * 12));
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  const frame = (y, tall) => shape("rect", { class: "frame", x: left, y, width, height: tall });
  // The last block is drawn whole, or a single wrong row past a tile's edge would hide under the line.
  const rowAt = (row) => top + (height * row) / (map.grid.length * map.row_step);

  const describe = (first, end, i) =>
    span("rows", i * map.row_step, Math.min((i + 1) * map.row_step, rows)) +
    (columns > 1 ? `, ${span("columns", first, end)}` : "");
  const parts = [blocks(map.grid, map.column_step, columns, top, height, describe)];
  for (const row of edges(rows, tileRows || 128, 10)) {
    parts.push(shape("path", { class: "edge", d: `M${left - 3} ${rowAt(row)}h${width + 3}` }));
    parts.push(label(left - 5, rowAt(row) + 3, "end", row));
  }
  for (const column of edges(columns, 32, 8)) {
    const x = left + (width * column) / columns;
    parts.push(shape("path", { class: "edge minor", d: `M${x} ${top - 2}v${height + 2}` }));
    if (x > left + 40) parts.push(label(x, top - 4, "middle", column));
  }
  parts.push(frame(top, height), label(left - 5, top + 7, "end", "row 0"));
  if (columns > 1) parts.push(label(left, top - 4, "start", "col 0"));

  let y = top + height + 6;
  for (const [noun, digits, step, size] of [
    ["head", map.heads, map.head_step, heads],
    ["batch", map.batch, map.batch_step, batch],
  ]) {
    if (size < 2 && noun === "batch") continue;
    parts.push(blocks([digits], step, size, y, strip, (a, b) => span(noun, a, b)));
    const gaps = edges(size, 1, 32).map((i) => `M${left + (width * i) / size} ${y}v${strip}`);
    parts.push(shape("path", { class: "gap", d: gaps.join("") }), frame(y, strip));
    parts.push(label(left - 5, y + 8, "end", noun), label(left + width + 4, y + 8, "start", size));
    y += strip + 4;
  }
  y += 4;
  for (let level = 0; level < 10; level++) {
    const x = left + level * 22 + (level === 9 ? 4 : 0);
    const title = shape("title", {}, levelWords(String(level)));
    parts.push(shape("rect", { class: `level${level} key`, x, y, width: 22, height: 6 }, title));
    const name = { 0: "ok", 1: "4×", 3: "64×", 5: "1k×", 7: "16k×", 9: "NaN" }[level];
    if (name) parts.push(label(x + 11, y + 16, "middle", name));
  }
  const subject = { lse: "LSE", max_logits: "max logits", dq: "dQ", dk: "dK", dv: "dV", dsinks: "gradient of the sinks" }[map.of] ?? "output";
  const what = `Error/bound: ${subject}, ${rows} × ${columns}`;
  figure.replaceChildren(
    shape("svg", { viewBox: `0 0 ${left + width + 26} ${y + 20}`, role: "img", "aria-label": what }, parts),
    element("figcaption", {}, what),
  );
  return figure;
}

// The theme follows the system until this button is pressed.

function addThemeButton() {
  const root = document.documentElement;
  const dark = () => (root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  const button = element("button", { id: "theme", type: "button" }, "Light / dark");
  button.addEventListener("click", () => (root.dataset.theme = dark() ? "light" : "dark"));
  document.querySelector("nav")?.append(button);
}

function drawStoredMaps(within) {
  for (const figure of within.querySelectorAll("figure[data-map]:empty")) {
    if (!figure.closest("details:not([open])")) {
      drawMap(figure, JSON.parse(figure.dataset.map), JSON.parse(figure.dataset.tiles));
    }
  }
}

addThemeButton();
document.querySelectorAll(".copyable").forEach(addCopyButton);
document.addEventListener("toggle", (event) => drawStoredMaps(event.target), true);
queueMicrotask(() => drawStoredMaps(document));
