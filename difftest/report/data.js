// The data that payload.py packs into the page. Only the index is opened at the start.

const FAILING = ["fail", "error", "crash", "timeout"];

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");

function bytesOf(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i); // Uint8Array.from is far slower.
  return bytes;
}

async function inflate(packed) {
  const source = new ReadableStream({ start: (stream) => (stream.enqueue(bytesOf(packed)), stream.close()) });
  return new Response(source.pipeThrough(new DecompressionStream("deflate"))).json();
}

function once(make) {
  let made;
  return () => (made ??= make());
}

const data = await inflate(byId("cells").textContent);
for (const [column, impl] of data.impls.entries()) Object.assign(impl, { column, ratios: impl.ratios.split(" ") });

const stateOf = (impl, row) => data.states[impl.states.charCodeAt(row) - 97];

const caseKeys = once(async () => {
  const { keys, spellings, unreadable } = await inflate(byId("keys").textContent);
  const mapOf = (object) => new Map(Object.entries(object));
  return { ids: data.cases, keys: mapOf(keys), spellings: mapOf(spellings), unreadable: new Set(unreadable) };
});

/** Returns a test of whether a case's row has the feature. */
function featureTest(name) {
  const bits = bytesOf(data.features[name]);
  return (row) => (bits[row >> 3] >> (row & 7)) & 1;
}

const details = once(async () => {
  const [places, ...chunks] = byId("chunks").textContent.split(" ");
  return { chunks, places: new Map((await inflate(places)).map((cell, place) => [cell, place])) };
});

/** The stored result, or null if the page had no room for it. */
async function detailOf(impl, row) {
  const { chunks, places } = await details();
  const place = places.get(row * data.impls.length + impl.column);
  return place === undefined ? null : (await inflate(chunks[Math.floor(place / data.chunk)]))[place % data.chunk];
}
