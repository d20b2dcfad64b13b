"use strict";

const MOST_BARS = 100;
const MOST_MARKS = 300; // In one item.
const FRAMES_TO_SETTLE = 8;
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const [filter, kind, failures, only, unfold] = ["filter", "kind", "failures", "only", "unfold"].map(byId);
const items = all(".item");
const kinds = all("[data-kind]");
const branches = all(".branch");
const isIndex = Boolean(byId("index"));
const kindsOf = (unit) => (isIndex ? unit.dataset.kind.split(" ") : [unit.dataset.kind]);
const isOn = (button) => button?.getAttribute("aria-pressed") === "true";
const press = (button, on) => button?.setAttribute("aria-pressed", on);

// The filter. A hit is an item, or a tool call if one is picked, with the number of matches before and in it.
const texts = new Map();
const unfolded = new Set();
const painted = new Set();
let hits = new Map();
let pattern = null;
let total = 0;
let current = -1;

// Previews repeat the text of their folds, so they are not searched.
function textNodes(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_ELEMENT | NodeFilter.SHOW_TEXT, (node) => {
    if (node.nodeType === Node.TEXT_NODE) return NodeFilter.FILTER_ACCEPT;
    return node.matches(".preview, .place, time, .said") ? NodeFilter.FILTER_REJECT : NodeFilter.FILTER_SKIP;
  });
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  return nodes;
}

const joined = (nodes) => nodes.map((node) => node.data).join("");

function textOf(unit) {
  if (!texts.has(unit)) texts.set(unit, joined(textNodes(unit)));
  return texts.get(unit);
}

// As in a search, a Latin letter matches itself with any accent.
const spellings = new Map();
for (let code = 0x41; code < 0x1f00; code++) {
  const letter = String.fromCharCode(code);
  const base = letter.normalize("NFD")[0].toLowerCase();
  if (/[a-z]/.test(base)) spellings.set(base, (spellings.get(base) ?? "") + letter);
}
const withAnyAccent = (letter) => {
  const letters = spellings.get(letter.normalize("NFD")[0].toLowerCase());
  return letters ? `[${letters}][\\u0300-\\u036f]*` : letter;
};

// The words and "quoted phrases" of the filter, as they were typed, and the pattern for one.
const terms = () => (filter.value.match(/"[^"]*"|[^\s"]+/g) ?? []).filter((term) => /[^\s"]/.test(term));
const sourceOf = (term) =>
  term
    .replaceAll('"', "")
    .trim()
    .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
    .replace(/\p{Script=Latin}[\u0300-\u036f]*/gu, withAnyAccent)
    .replace(/\s+/g, "\\s+");

// Only what is near the screen is highlighted. A match may span nodes, and so take several marks.
function paint(unit, from = 0) {
  unpaint(unit);
  painted.add(unit);
  if (!pattern) return;
  const nodes = textNodes(unit);
  const pieces = [];
  let [number, at, offset] = [-1, 0, 0];
  for (const match of joined(nodes).matchAll(pattern)) {
    if (++number < from) continue;
    if (number >= from + MOST_MARKS) break;
    for (let start = match.index, end = start + match[0].length; start < end; ) {
      while (offset + nodes[at].length <= start) offset += nodes[at++].length;
      const stop = Math.min(end, offset + nodes[at].length);
      pieces.push([nodes[at], start - offset, stop - start, number]);
      start = stop;
    }
  }
  for (const [node, start, length, match] of pieces.reverse()) {
    const [text, mark] = [node.splitText(start), document.createElement("mark")];
    text.splitText(length);
    mark.dataset.match = match;
    text.replaceWith(mark);
    mark.append(text);
  }
}

function unpaint(unit) {
  if (!painted.delete(unit)) return;
  for (const mark of all("mark", unit)) mark.replaceWith(...mark.childNodes);
  unit.normalize();
}

function openAround(element) {
  for (let fold = element; (fold = fold?.closest("details:not([open])")); fold = fold.parentElement) {
    fold.open = true;
    unfolded.add(fold);
  }
}

const nearScreen = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      if (!isIntersecting) continue;
      for (const unit of [target, ...all(".tool", target)]) {
        if (!hits.has(unit) || painted.has(unit)) continue;
        paint(unit);
        for (const mark of all("mark", unit)) if (!mark.closest("summary, .prompt")) openAround(mark);
      }
    }
  },
  { rootMargin: "100% 0px" },
);

// Whether a session has every word. The link leads to the first message that has them all, or else to one that has some.
function searchCard(card, words) {
  const [link, snippet, said] = [".session", ".snippet", ".said"].map((each) => card.querySelector(each));
  link.dataset.page ??= link.getAttribute("href");
  if (snippet.firstChild) snippet.replaceChildren();
  if (link.search) link.href = link.dataset.page;
  const [own, text] = [textOf(card), words.length ? said.textContent : ""];
  if (!words.every((word) => word.test(own) || word.test(text))) return false;
  if (!words.length) return true;
  const [lines, places] = [text.split("\n"), said.dataset.places.split(" ")];
  let [at, query] = [lines.findIndex((line, n) => places[n] && words.every((word) => word.test(line))), filter.value];
  if (at < 0) {
    const first = words.findIndex((word) => word.test(text));
    [at, query] = [lines.findIndex((line) => words[first]?.test(line)), terms()[first]];
  }
  if (at < 0) return true;
  if (places[at]) {
    const [line, start] = [lines[at], Math.max(lines[at].search(pattern) - 60, 0)];
    snippet.textContent = `${start ? "…" : ""}${line.slice(start, start + 200)}${line.length > start + 200 ? "…" : ""}`;
  }
  link.href = `${link.dataset.page}?${new URLSearchParams({ q: query })}${places[at] ? `#p${places[at]}` : ""}`;
  return true;
}

function applyFilter() {
  const sources = terms().map(sourceOf);
  const words = sources.map((source) => new RegExp(source, "iu"));
  const isPicking = Boolean(kind.value) || isOn(failures);
  const isActive = isPicking || words.length > 0;
  // Words that stand together, as they were typed, are one match.
  pattern = words.length ? new RegExp([sources.join("\\s+"), ...sources].join("|"), "giu") : null;
  nearScreen.disconnect();
  for (const unit of painted) unpaint(unit);
  for (const fold of unfolded) fold.open = false;
  unfolded.clear();
  select(null);
  [hits, total, current] = [new Map(), 0, -1];

  let units = isOn(failures) ? all("[data-failed]") : isPicking ? kinds : items;
  if (kind.value) units = units.filter((unit) => kindsOf(unit).includes(kind.value));
  for (const unit of units) {
    const matches = isIndex ? searchCard(unit, words) : words.every((word) => word.test(textOf(unit)));
    if (!matches || !isActive) continue;
    const count = pattern && !isIndex ? textOf(unit).match(pattern).length : 1;
    hits.set(unit, { before: total, count });
    total += count;
  }

  const hides = isActive && (isIndex || isOn(only));
  const shown = new Set([...hits.keys()].map((unit) => unit.closest(".item")));
  const open = new Set([...shown].map((item) => item.parentElement));
  const hide = (element, hidden) => element.toggleAttribute("hidden", hidden);
  for (const item of items) hide(item, hides && !shown.has(item));
  for (const branch of branches) hide(branch, hides && !open.has(branch));
  for (const branch of branches) if (open.has(branch)) openAround(branch);
  if (!isIndex) for (const tool of kinds) hide(tool, hides && isPicking && !hits.has(tool));
  if (pattern) for (const item of shown) nearScreen.observe(item);
  byId("steps").hidden = !isActive;
  showCount();
}

function showCount() {
  const [one, several] = isIndex ? ["session", "sessions"] : ["match", "matches"];
  const number = total.toLocaleString("en");
  const count = current < 0 ? `${number} ${total === 1 ? one : several}` : `${current + 1} of ${number}`;
  byId("matches").value = byId("steps").hidden ? "" : count;
}

function select(element) {
  for (const each of all(".current")) each.classList.remove("current");
  element?.classList.add("current");
}

function step(by) {
  if (!total) return;
  current = current < 0 && by < 0 ? total - 1 : (current + by + total) % total;
  const [unit, { before }] = [...hits].find(([, hit]) => current < hit.before + hit.count);
  const number = current - before;
  paint(unit, number - (number % MOST_MARKS));
  const found = (!isIndex && unit.querySelector(`mark[data-match="${number}"]`)) || unit;
  for (const each of [found, ...all("details", found)]) openAround(each);
  select(found);
  showCount();
  settle(() => found.scrollIntoView({ block: found === unit ? "start" : "center" }));
}

// Items that have not been on the screen have a guessed height, so a jump is repeated while they are laid out.
let settling = 0;
function settle(jump, frames = FRAMES_TO_SETTLE) {
  cancelAnimationFrame(settling);
  jump();
  if (frames) settling = requestAnimationFrame(() => settle(jump, frames - 1));
}

// The filter is kept in the address. The place is kept as an item, since an offset means nothing after a reload.
function address(hash = location.hash) {
  const state = { q: filter.value, kind: kind.value, failures: isOn(failures) && 1, all: only && !isOn(only) && 1 };
  const url = new URL(location);
  url.search = new URLSearchParams(Object.entries(state).filter(([, value]) => value));
  url.hash = hash;
  return url;
}

function record(method, state, url) {
  try {
    history[method](state, "", url);
  } catch {} // A sandboxed viewer has no history, and the page works without.
}

function remember() {
  const below = document.querySelector(".toolbar").getBoundingClientRect().bottom + 1;
  const near = [0, 16].map((gap) => document.elementFromPoint(innerWidth / 2, below + gap)?.closest(".item"));
  const item = near.find(Boolean);
  const place = item && { item: items.indexOf(item), top: item.getBoundingClientRect().top };
  record("replaceState", { current, ...place }, address());
}

function goToTarget() {
  const target = byId(location.hash.slice(1));
  for (const each of all(".target")) each.classList.remove("target");
  if (!target) return false;
  if (target.closest("[hidden]")) {
    press(only, false);
    applyFilter();
    record("replaceState", null, address());
  }
  openAround(target);
  target.classList.add("target");
  settle(() => target.scrollIntoView());
  return true;
}

function restore(isReload) {
  const state = new URLSearchParams(location.search);
  filter.value = state.get("q") ?? "";
  kind.value = kinds.some((each) => kindsOf(each).includes(state.get("kind"))) ? state.get("kind") : "";
  press(failures, state.has("failures"));
  press(only, !state.has("all"));
  applyFilter();
  const saved = history.state;
  current = Math.min(saved?.current ?? -1, total - 1);
  showCount();
  const item = items[saved?.item];
  const hasTarget = goToTarget();
  if (!saved || (hasTarget && isReload)) {
    // A link with a filter, as the index makes, lands on the first match in its item.
    const hit = hits.get(hasTarget ? byId(location.hash.slice(1)) : hits.keys().next().value);
    if (hit && pattern && !isIndex) step(hit.before - current);
    return;
  }
  openAround(item);
  settle(() => (item ? scrollBy(0, item.getBoundingClientRect().top - saved.top) : scrollTo(0, 0)));
}

function refilter() {
  cancelAnimationFrame(settling);
  applyFilter();
  if (byId("steps").hidden) press(only, true);
  else if (scrollY > document.querySelector("main").offsetTop) {
    const first = hits.keys().next().value;
    if (first) settle(() => first.scrollIntoView());
  }
  record("replaceState", null, address(""));
}

// In a long session a bar stands for several turns, and shows the largest of them.
function drawChart(chart) {
  const turns = items.filter((item) => item.dataset.tokens > 0);
  const tokens = (turn) => Number(turn.dataset.tokens);
  const largest = (some) => some.reduce((a, b) => (tokens(b) > tokens(a) ? b : a));
  if (turns.length < 2) return;
  const most = tokens(largest(turns));
  const size = Math.ceil(turns.length / MOST_BARS);
  for (let start = 0; start < turns.length; start += size) {
    const turn = largest(turns.slice(start, start + size));
    const bar = document.createElement("a");
    bar.href = `#${turn.id}`;
    bar.title = `#${turn.id.slice(1)}: ${tokens(turn).toLocaleString("en")} tokens`;
    bar.tabIndex = -1;
    bar.style.height = `${(100 * tokens(turn)) / most}%`;
    chart.firstElementChild.append(bar);
  }
  chart.hidden = false;
}

// The whole image fills the screen, and a click shows it at its full size.
function enlarge(image) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const [copy, close] = [image.cloneNode(), document.createElement("button")];
  close.textContent = "Close";
  dialog.append(copy, close);
  copy.addEventListener("click", () => copy.classList.toggle("full"));
  close.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  dialog.showModal();
}

// A link shows its item among the others, with the filter still highlighting. Back hides them again.
function follow(link) {
  remember();
  if (!byId("steps").hidden && isOn(only)) {
    press(only, false);
    applyFilter();
  }
  current = (hits.get(link.closest(".tool")) ?? hits.get(link.closest(".item")))?.before ?? -1;
  showCount();
  record("pushState", null, address(link.hash));
  if (location.hash !== link.hash) location.hash = link.hash;
  goToTarget();
}

filter.addEventListener("input", refilter);
kind.addEventListener("change", refilter);
filter.addEventListener("keydown", (event) => event.key === "Enter" && step(event.shiftKey ? -1 : 1));
byId("previous").addEventListener("click", () => step(-1));
byId("next").addEventListener("click", () => step(1));
for (const button of [failures, only]) {
  button?.addEventListener("click", () => {
    press(button, !isOn(button));
    const at = button === only ? current : -1;
    refilter();
    if (at >= 0) step(at + 1);
  });
}

unfold?.addEventListener("click", () => {
  press(unfold, !isOn(unfold));
  unfolded.clear();
  for (const fold of all("details")) fold.open = isOn(unfold);
});

byId("theme").addEventListener("click", () => {
  const chosen = document.documentElement.dataset;
  const dark = chosen.theme ? chosen.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  chosen.theme = dark ? "light" : "dark";
});

document.addEventListener("click", (event) => {
  const [link, zoom] = ["a", ".zoom"].map((each) => event.target.closest(each));
  if (zoom) enlarge(zoom.firstElementChild);
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (!link.getAttribute("href").startsWith("#")) return remember();
  event.preventDefault();
  follow(link);
});

let resting = 0;
addEventListener("scroll", () => {
  clearTimeout(resting);
  resting = setTimeout(remember, 200);
});
for (const type of ["wheel", "touchmove"]) addEventListener(type, () => cancelAnimationFrame(settling), { passive: true });
addEventListener("popstate", () => restore(false));

const tally = new Map();
for (const name of kinds.flatMap(kindsOf)) tally.set(name, (tally.get(name) ?? 0) + 1);
for (const name of [...tally.keys()].sort()) kind.add(new Option(`${name} (${tally.get(name)})`, name));
kind.hidden = !tally.size;
if (failures) failures.textContent += ` (${all("[data-failed]").length})`;
if (byId("chart")) drawChart(byId("chart"));
const [back, query] = [document.querySelector(".back"), new URLSearchParams(location.search).get("q")];
if (back && query) back.search = new URLSearchParams({ q: query });
history.scrollRestoration = "manual";
restore(performance.getEntriesByType("navigation")[0]?.type === "reload");
