// A strip is one stop for the Tab key. The arrow keys, Home and End move between its runs.
for (const strip of document.querySelectorAll(".strip")) {
  const links = [...strip.querySelectorAll("a")];
  const choose = (chosen) => links.forEach((link) => (link.tabIndex = link === chosen ? 0 : -1));
  choose(links.at(-1));
  strip.addEventListener("keydown", (event) => {
    const at = links.indexOf(event.target);
    const next = links[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: links.length - 1 }[event.key]];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(next);
    next.focus();
  });
}
