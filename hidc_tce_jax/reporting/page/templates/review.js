"use strict";
const toolbar = document.querySelector(".toolbar");
const cells = [...document.querySelectorAll(".cell")];
const facts = new Map(cells.map((cell) => [cell, JSON.parse(cell.dataset.cell)]));
const chosen = new Map(); // The values of each settled cell.
const steps = []; // Each choice's cell, and the values that it had before.
let current = cells[0];

const same = (a, b) => JSON.stringify([...a].sort()) === JSON.stringify([...b].sort());
const corrected = () => cells.filter((c) => chosen.has(c) && !same(chosen.get(c), facts.get(c).old));

// Local pages may all share one storage. With an entry for each cell, two tabs lose nothing.
function storageKey(cell) {
  const { row, image, column } = facts.get(cell);
  return JSON.stringify(["hidc-tce review 1", toolbar.dataset.table, row, image, column]);
}

function withStorage(work) {
  try {
    work();
  } catch {
    document.getElementById("unkept").hidden = false;
  }
}

function show(cell, values) {
  values ? chosen.set(cell, values) : chosen.delete(cell);
  cell.classList.toggle("settled", Boolean(values));
  cell.querySelector("output").textContent = values ? `✓ ${values.join("; ") || "blank"}` : "";
  for (const button of cell.querySelectorAll("[data-values]")) {
    const isChosen = Boolean(values) && same(values, JSON.parse(button.dataset.values));
    button.setAttribute("aria-pressed", isChosen);
  }
}

function showProgress() {
  const count = corrected().length;
  const progress = `${chosen.size} of ${cells.length} settled, ${count} changed`;
  document.getElementById("progress").textContent = progress;
  document.getElementById("save").disabled = !count;
}

function load() {
  withStorage(() => cells.forEach((c) => show(c, JSON.parse(localStorage.getItem(storageKey(c))))));
  showProgress();
}

function set(cell, values) {
  const key = storageKey(cell);
  withStorage(() => (values ? localStorage.setItem(key, JSON.stringify(values)) : localStorage.removeItem(key)));
  show(cell, values);
  showProgress();
}

function choose(cell, values) {
  steps.push([cell, chosen.get(cell)]);
  set(cell, values);
}

// The page stays still under a mouse, so that a double click cannot settle a second cell.
function moveTo(cell, scrolls = true) {
  cell?.focus({ preventScroll: true });
  if (scrolls) cell?.scrollIntoView({ block: "center" });
}

const nextOpen = (cell) => cells.slice(cells.indexOf(cell)).find((c) => !chosen.has(c)) ?? cell;

// A known value keeps its spelling, and stays whole even if it has a semicolon.
function typedValues(input) {
  const tidy = (text) => text.normalize().trim().replace(/\s+/g, " ");
  const known = (text) => [...input.list.options].find((o) => o.value.toLowerCase() === tidy(text).toLowerCase())?.value;
  const parts = "several" in input.list.dataset && !known(input.value) ? input.value.split(";") : [input.value];
  return [...new Set(parts.map((text) => known(text) ?? tidy(text)).filter(Boolean))];
}

function takeTyped(input) {
  const values = typedValues(input);
  input.value = "";
  if (values.length) choose(input.closest(".cell"), values);
}

// The file is as reporting/corrections.py reads it, with the guards of reporting/tables.py.
function asCsv() {
  const text = (values) => (values.length > 1 || values[0]?.startsWith("[") ? JSON.stringify(values) : values[0] ?? "");
  const guarded = (field) => (/^-\d[\d.,]*$/.test(field) ? field : field.replace(/^(?='*\s*[=+@\t\r-])/, "'"));
  const rows = corrected().map((cell) => {
    const { row, product, image, column, old } = facts.get(cell);
    return [String(row || ""), product, image, column, text(old), text(chosen.get(cell)), toolbar.dataset.settings];
  });
  const line = (row) => row.map((field) => `"${guarded(field).replaceAll('"', '""')}"`).join(",") + "\r\n";
  return "\ufeff" + [["row", "product", "image", "column", "old", "new", "settings"], ...rows].map(line).join("");
}

document.getElementById("save").addEventListener("click", () => {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([asCsv()], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
});

document.addEventListener("focusin", ({ target }) => {
  current?.classList.remove("current");
  current = target.closest(".cell") ?? current;
  current?.classList.add("current");
});

document.addEventListener("change", ({ target }) => takeTyped(target));

document.addEventListener("click", ({ target }) => {
  const button = target.closest(".cell button");
  if (!button) return;
  const cell = button.closest(".cell");
  choose(cell, button.dataset.values && JSON.parse(button.dataset.values));
  moveTo(nextOpen(cell), false);
});

document.addEventListener("keydown", (event) => {
  if (!current || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key?.toLowerCase(); // Picking from a list sends no key.
  const button = [...current.querySelectorAll("[data-key]")].find((b) => b.dataset.key === key);
  if (event.target.matches("input")) {
    if (key !== "enter" && key !== "escape") return;
    if (key === "escape") event.target.value = "";
    const isTyped = Boolean(event.target.value.trim());
    takeTyped(event.target);
    moveTo(isTyped ? nextOpen(current) : current);
  } else if (key === "arrowdown" || key === "arrowup") {
    moveTo(cells[cells.indexOf(current) + (key === "arrowdown" ? 1 : -1)]);
  } else if (key === "o") {
    current.querySelector("input").focus();
  } else if (key === "u") {
    const [cell, values] = steps.pop() ?? [current];
    set(cell, values);
    moveTo(cell);
  } else if (button && !event.repeat) {
    choose(current, JSON.parse(button.dataset.values));
    moveTo(nextOpen(current));
  } else {
    return;
  }
  event.preventDefault();
});

window.addEventListener("storage", load);
load();
moveTo(nextOpen(current), chosen.size > 0);
