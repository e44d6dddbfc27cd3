// Unpacks a page's data, shows one signature at a time, and marks a node in every view.

const NARROW_PLOT = 620;
const ROWS = ".costliest, .graph, .report tbody";

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];

async function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).text), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

function plotted() {
  return (window.Bokeh?.documents ?? []).flatMap((plot) => [...plot.all_models]);
}

async function drawPlots(plots) {
  for (const [id, plot] of Object.entries(plots)) await Bokeh.embed.embed_item(plot, id);
  const ranges = plotted().filter((model) => model.name === "time");
  for (const range of ranges) {
    range.change.connect(() => {
      for (const other of ranges) other.setv({ start: range.start, end: range.end });
    });
  }
  fitLegends();
}

function removePlots() {
  for (const view of Bokeh.index.roots) view.remove();
  Bokeh.documents.length = 0;
}

function fitLegends() {
  const isNarrow = (find("section") ?? document.body).clientWidth < NARROW_PLOT;
  for (const legend of plotted().filter((model) => model.type === "Legend")) {
    if (legend.orientation === "horizontal") legend.ncols = isNarrow ? 2 : "auto";
  }
}

function markInPlots(node) {
  for (const source of plotted().filter((model) => model.data?.node)) {
    const own = [...source.data.node.keys()].filter((at) => source.data.node[at] === node);
    // An index past the end dims a source in which the node has no shape.
    source.selected.indices = node === null || own.length ? own : [source.data.node.length];
  }
}

function markInLists(node) {
  for (const old of findAll(".marked")) old.classList.remove("marked");
  for (const item of findAll(`[data-node="${node}"]`)) {
    item.classList.add("marked");
    const list = item.closest(".scroll");
    const above = list ? item.offsetTop - list.scrollTop : 0;
    if (list && (above < 30 || above > list.clientHeight - item.offsetHeight)) {
      list.scrollTop = item.offsetTop - list.clientHeight / 2;
    }
  }
}

function sortBy(heading) {
  const isNumber = heading.classList.contains("number");
  const first = isNumber && heading.cellIndex ? "descending" : "ascending";
  const flipped = { ascending: "descending", descending: "ascending" };
  const direction = flipped[heading.ariaSort] ?? first;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = direction;
  const natural = new Intl.Collator("en", { numeric: true });
  const order = isNumber
    ? (a, b) => Number(a.dataset.value ?? -1) - Number(b.dataset.value ?? -1)
    : (a, b) => natural.compare(a.textContent, b.textContent);
  const body = heading.closest("table").tBodies[0];
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  const isBlank = (cell) => Number(!cell.textContent);
  const sign = direction === "ascending" ? 1 : -1;
  cells.sort((a, b) => isBlank(a) - isBlank(b) || sign * order(a, b));
  for (const cell of cells) body.append(cell.parentNode);
  enterAtFirstRow(body);
}

function search(box) {
  const words = box.value.toLowerCase().split(/\s+/);
  const body = find("#Nodes tbody");
  for (const row of body.rows) {
    const texts = [...row.cells].map((cell) => cell.title && `${cell.title} ${cell.textContent}`);
    const text = texts.join(" ").toLowerCase();
    row.hidden = !words.every((word) => word === row.dataset.node || text.includes(word));
  }
  const shown = [...body.rows].filter((row) => !row.hidden).length;
  find("#Nodes output").value = box.value ? `${shown} of ${body.rows.length} nodes` : "";
  enterAtFirstRow(body);
}

// A list is one stop for Tab, and the arrow keys move within it.
function rowsOf(list) {
  return [...list.children].filter((row) => row.dataset.node && !row.hidden);
}

function enterAtFirstRow(list) {
  rowsOf(list).forEach((row, at) => (row.tabIndex = at ? -1 : 0));
}

function moveFocus(row, key) {
  const rows = rowsOf(row.parentNode);
  const at = rows.indexOf(row);
  const next = rows[{ ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: rows.length - 1 }[key]];
  if (next) [row.tabIndex, next.tabIndex] = [-1, 0];
  next?.focus();
  return Boolean(next);
}

class Page {
  marked = null;

  constructor(data) {
    this.data = data;
    window.markClicked = (source) => this.mark(source.data.node[source.inspected.indices[0]]);
    window.markAgain = () => markInPlots(this.marked);
    addEventListener("resize", fitLegends);
    addEventListener("input", ({ target }) => target.matches("#Nodes input") && search(target));
    addEventListener("click", ({ target }) => this.choose(target));
    addEventListener("keydown", (event) => this.press(event));
    matchMedia("(prefers-color-scheme: dark)").onchange = () => {
      for (const view of window.Bokeh?.index.roots ?? []) view.request_repaint?.();
    };
  }

  async show(number) {
    delete document.body.dataset.ready;
    const own = (this.own = this.data.signatures?.[number] ?? this.data);
    if (own.body) find("#signature").innerHTML = own.body;
    this.marked = null;
    this.viewer = this.data.ir && new IrViewer(find("#ir"), this.data.ir, own);
    for (const heading of findAll(".report thead th")) heading.tabIndex = 0;
    findAll(ROWS).forEach(enterAtFirstRow);
    for (const link of findAll("nav a")) link.hidden = !document.getElementById(link.hash.slice(1));
    if (own.plots) await drawPlots(own.plots);
    document.body.dataset.ready = "";
  }

  choose(target) {
    const [node, heading, signature] = ["[data-node]", "thead th", "[data-signature]"].map((kind) =>
      target.closest(kind),
    );
    if (node) this.mark(Number(node.dataset.node), node);
    else if (heading) sortBy(heading);
    else if (target.closest(".close")) this.mark(null);
    else if (signature && "ready" in document.body.dataset) {
      removePlots();
      this.show(signature.dataset.signature);
      find(".signatures [aria-current]").focus();
    }
  }

  press(event) {
    const { key, target } = event;
    if (key === "Escape") this.mark(null);
    else if ((key === "Enter" || key === " ") && target.matches("th, [data-node]:not(button)")) {
      event.preventDefault();
      this.choose(target);
    } else if (target.parentNode?.matches?.(ROWS) && moveFocus(target, key)) event.preventDefault();
  }

  mark(node = null, opener = null) {
    const story = find("#story");
    if (!story) return;
    const hadFocus = story.contains(document.activeElement);
    this.marked = node;
    story.hidden = node === null;
    find("#story > div").innerHTML = this.own.stories[node] ?? "";
    story.scrollTop = find("aside").scrollTop = 0;
    markInPlots(node);
    markInLists(node);
    this.viewer?.mark(node);
    // A story may take the place of the list that it was opened from.
    if (node !== null) this.opener = opener;
    if (opener?.closest("aside") && !opener.offsetParent) find(".close").focus({ preventScroll: true });
    else if (node === null && hadFocus) this.opener?.focus({ preventScroll: true });
  }
}

(async () => {
  const data = JSON.parse(await unpacked("data"));
  if (window.frameElement) {
    const fit = () => (frameElement.style.height = `${document.body.offsetHeight + 2}px`);
    new ResizeObserver(fit).observe(document.body);
  }
  document.head.append(element("script", { text: await unpacked("library") }));
  await new Page(data).show(0);
})();
