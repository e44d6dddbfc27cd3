// The IR viewer. Only the lines in sight are in the document, so its size does not matter.
"use strict";

const LINE_HEIGHT = 18;
const LINES_DRAWN = 60;
const CONTEXT_LINES = 2;
const TOKEN =
  /(?<string>"(?:[^"\\]|\\.)*")|(?<value>[%^][\w.$-]+)|(?<type>![\w.]+(?:<[^>]*>)?)|(?<operation>\b[a-z]+\.[a-z_]+\b)|(?<digits>-?\b\d[\d.]*(?:e[-+]?\d+)?)/g;

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function isNote(line) {
  return /^\s*qhpi\.note /.test(line.text);
}

function highlighted(text) {
  const parts = [];
  let at = 0;
  for (const match of text.matchAll(TOKEN)) {
    const className = Object.keys(match.groups).find((kind) => match.groups[kind]);
    parts.push(text.slice(at, match.index), element("span", { className }, match[0]));
    at = match.index + match[0].length;
  }
  return [...parts, text.slice(at)];
}

// Lines are the same if they differ only in their values' numbers, wherever they stand.
function withoutPartner(lines, others) {
  const key = (line) => `${line.nodes[0]} ${line.text.replace(/%[\w.$-]+/g, "%")}`;
  const left = new Map();
  for (const own of others.map(key)) left.set(own, (left.get(own) ?? 0) + 1);
  return lines.map(key).map((own) => left.set(own, (left.get(own) ?? 0) - 1).get(own) < 0);
}

function difference(before, after) {
  const [gone, fresh] = [withoutPartner(before, after), withoutPartner(after, before)];
  const merged = [];
  for (let old = 0, now = 0; old < before.length || now < after.length; ) {
    // Where everything changed, this sets each node's new lines under its old ones.
    const last = merged.at(-1)?.nodes[0];
    const isDue = ({ nodes: [node] }) => node === undefined || node === last;
    const isNewFirst =
      gone[old] && fresh[now] && (isNote(after[now]) || (isDue(after[now]) && !isDue(before[old])));
    if (gone[old] && !isNewFirst) merged.push({ ...before[old++], change: "removed" });
    else if (fresh[now]) merged.push({ ...after[now++], change: "added" });
    else merged.push(after[(old++, now++)]);
  }
  return merged;
}

// Each fold maps its first line to the line after its last: a region, or a run of one kind.
function foldsOf(lines, isDifference) {
  const near = (at) => lines.slice(Math.max(at - CONTEXT_LINES, 0), at + CONTEXT_LINES + 1);
  const kinds = lines.map((line, at) => {
    if (isDifference) return near(at).some((other) => other.change) ? undefined : "unchanged";
    return isNote(line) ? "notes" : line.nodes[0];
  });
  const folds = new Map();
  const regions = [];
  for (let at = 0, start = 0; at < lines.length; at++) {
    if (!isDifference && lines[at].text.endsWith("{")) regions.push(at);
    if (regions.length && lines[at].text.trim() === "}") {
      folds.set(regions.pop(), { end: at, kind: "region" });
    }
    if (kinds[at + 1] === kinds[at] && kinds[at] !== undefined) continue;
    if (at > start) folds.set(start, { end: at + 1, kind: kinds[at] });
    start = at + 1;
  }
  return folds;
}

// Numbers and ranges pick nodes. Anything else is sought in their names, or else in the lines.
function lineTest(text, names) {
  const range = /(\d+)(?:\s*(?:-|\.\.)\s*(\d+))?/g;
  if (/^[\s,.-]*$/.test(text.replace(range, "")) && /\d/.test(text)) {
    const ranges = [...text.matchAll(range)].map(([, first, last]) => [first, last ?? first]);
    return (line) => line.nodes.some((n) => ranges.some(([low, high]) => low <= n && n <= high));
  }
  const has = (own) => own.toLowerCase().includes(text.toLowerCase());
  const isNamed = names.map(has);
  if (text && isNamed.includes(true)) return (line) => line.nodes.some((node) => isNamed[node]);
  return (line) => has(line.text);
}

class IrViewer {
  constructor(root, { names, lines, difference }, { subgraph, others = [], layers = [] }) {
    this.layers = layers;
    this.stages = [];
    const isOwn = (index) => subgraph === undefined || index === subgraph;
    const line = ([text, nodes, index]) => ({ text, nodes: isOwn(index) ? nodes : [] });
    for (const own of lines) {
      const kept = own?.filter(([, , index]) => !others.includes(index));
      this.stages.push(kept?.map(line) ?? this.stages.at(-1));
    }
    this.current = difference ? 1 : 0;
    this.tabs = names.map((name, index) => {
      const onclick = () => ((this.current = index), this.select());
      const looks = lines[index] ? {} : { className: "same", title: "This pass changed nothing" };
      return element("button", { onclick, ...looks }, name);
    });
    const choices = ["nothing", "the stage before", ...names];
    const options = choices.map((name) => element("option", {}, name));
    this.base = element("select", { onchange: () => this.select() }, ...options);
    this.base.selectedIndex = difference ? 2 : 0;
    this.filter = element("input", { type: "text", placeholder: "3, 3-7 or a name" });
    this.filter.oninput = () => this.select();
    this.count = element("span", { className: "count" });
    this.lines = element("div", { className: "lines" });
    this.sheet = element("div", { className: "sheet" }, this.lines);
    this.listing = element("div", { className: "listing" }, this.sheet);
    this.listing.onscroll = () => this.draw();
    const foldAll = (chosen) => () => this.fold(chosen);
    const controls = [
      element("label", {}, "Nodes ", this.filter),
      ...(names.length > 1 ? [element("label", {}, "Compare with ", this.base)] : []),
      element(
        "span",
        {},
        element("button", { onclick: foldAll((kind) => kind !== "region") }, "Fold"),
        " ",
        element("button", { onclick: foldAll(() => false) }, "Unfold"),
      ),
    ];
    root.append(
      element("div", { className: "stages" }, ...this.tabs),
      element("div", { className: "controls" }, ...controls, this.count),
      this.listing,
    );
    this.select();
  }

  mark(node) {
    this.marked = node;
    this.reveal();
  }

  select() {
    this.tabs.forEach((tab, index) => (tab.ariaPressed = String(index === this.current)));
    const sought = this.filter.value.trim();
    const cut = (lines) => (sought ? lines.filter(lineTest(sought, this.layers)) : lines);
    const choice = this.base.selectedIndex;
    const base = choice && (this.stages[choice === 1 ? this.current - 1 : choice - 2] ?? []);
    const own = cut(this.stages[this.current]);
    this.rows = base ? difference(cut(base), own) : own;
    this.folds = foldsOf(this.rows, Boolean(base));
    const changed = (kind) => this.rows.filter((row) => row.change === kind).length;
    this.count.textContent = base
      ? `${changed("added")} added, ${changed("removed")} removed`
      : `${own.length.toLocaleString("en")} lines`;
    if (sought && !this.rows.length) this.count.textContent = `Nothing here matches “${sought}”`;
    this.listing.scrollTop = 0;
    this.fold((kind, size) => kind === "unchanged" || (kind === "notes" && size > 12));
    this.reveal();
  }

  fold(chosen) {
    for (const [start, fold] of this.folds) fold.isShut = chosen(fold.kind, fold.end - start);
    this.layOut();
  }

  layOut() {
    this.visible = [];
    for (let at = 0; at < this.rows.length; ) {
      this.visible.push(at);
      at = this.folds.get(at)?.isShut ? this.folds.get(at).end : at + 1;
    }
    this.sheet.style.height = `${this.visible.length * LINE_HEIGHT}px`;
    this.draw();
  }

  reveal() {
    const isOwn = (row) => row.nodes.length && row.nodes[0] === this.marked && !isNote(row);
    const find = (test) => this.visible.findIndex((at) => test(this.rows[at]));
    const first = find(isOwn) >= 0 ? find(isOwn) : find((row) => row.nodes.includes(this.marked));
    if (first >= 0) this.listing.scrollTop = (first - 3) * LINE_HEIGHT;
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.listing.scrollTop / LINE_HEIGHT) - 15, 0);
    this.lines.style.top = `${first * LINE_HEIGHT}px`;
    const shown = this.visible.slice(first, first + LINES_DRAWN);
    this.lines.replaceChildren(...shown.map((at) => this.line(at)));
  }

  line(at) {
    const [row, fold] = [this.rows[at], this.folds.get(at)];
    const onclick = fold && (() => ((fold.isShut = !fold.isShut), this.layOut()));
    const sign = { added: "+", removed: "−" }[row.change] ?? "";
    const arrow = fold ? (fold.isShut ? "▸" : "▾") : sign;
    const node = element("span", { title: "The source node" }, String(row.nodes[0] ?? ""));
    if (row.nodes.length) node.dataset.node = row.nodes[0];
    const twisty = element("span", { className: "twisty", onclick }, arrow);
    const line = element("div", { className: `line ${row.change ?? ""}` });
    line.append(element("span", { className: "gutter" }, node, twisty));
    if (fold?.isShut) {
      const what = fold.kind === "notes" ? "notes" : "lines";
      line.append(" ", element("span", { className: "folded", onclick }, `${fold.end - at} ${what}`));
    }
    line.append(...highlighted(row.text));
    if (row.nodes.includes(this.marked) && !row.change) {
      line.classList.add("is-marked");
    }
    return line;
  }
}
