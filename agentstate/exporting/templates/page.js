"use strict";

const MOST_BARS = 100;
const MOST_UNFOLDED = 50;
const items = [...document.querySelectorAll(".item")];
const filter = document.getElementById("filter");
const unfold = document.getElementById("unfold");
let texts = null;
let unfolded = [];

// Shows the items that hold every word, and opens the first few folds that hide one.
function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  texts ??= items.map((item) => item.textContent.toLowerCase());
  const shown = items.filter((item, index) => {
    item.hidden = !words.every((word) => texts[index].includes(word));
    return !item.hidden;
  });
  for (const fold of unfolded) fold.open = false;
  unfolded = shown
    .slice(0, MOST_UNFOLDED)
    .flatMap((item) => [...item.querySelectorAll("details:not([open])")])
    .filter((fold) => words.some((word) => fold.textContent.toLowerCase().includes(word)));
  for (const fold of unfolded) fold.open = true;
  document.getElementById("matches").value = words.length ? `${shown.length} of ${items.length}` : "";
}

// In a long session a bar stands for several turns, and shows the largest of them.
function drawChart(chart) {
  const turns = items.filter((item) => item.dataset.tokens > 0);
  const tokens = (turn) => Number(turn.dataset.tokens);
  const largest = (some) => some.reduce((a, b) => (tokens(b) > tokens(a) ? b : a));
  if (turns.length < 2) return;
  const most = tokens(largest(turns));
  const step = Math.ceil(turns.length / MOST_BARS);
  for (let start = 0; start < turns.length; start += step) {
    const turn = largest(turns.slice(start, start + step));
    const bar = document.createElement("a");
    bar.href = `#${turn.id}`;
    bar.title = `#${turn.id.slice(1)}: ${tokens(turn).toLocaleString("en")} tokens`;
    bar.tabIndex = -1;
    bar.style.height = `${(100 * tokens(turn)) / most}%`;
    chart.firstElementChild.append(bar);
  }
  chart.hidden = false;
}

filter.addEventListener("input", applyFilter);
if (filter.value) applyFilter();

unfold?.addEventListener("click", () => {
  const open = unfold.getAttribute("aria-pressed") === "false";
  unfold.setAttribute("aria-pressed", open);
  unfolded = [];
  for (const fold of document.querySelectorAll("details")) fold.open = open;
});

document.getElementById("theme").addEventListener("click", () => {
  const chosen = document.documentElement.dataset;
  const dark = chosen.theme ? chosen.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  chosen.theme = dark ? "light" : "dark";
});

// A link to an item has to work while the filter hides that item.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link && filter.value) {
    filter.value = "";
    applyFilter();
  }
});

const chart = document.getElementById("chart");
if (chart) drawChart(chart);
