"""The report and the notebook's views, in a real browser."""

import re
import shutil
from contextlib import contextmanager
from itertools import pairwise

import pytest
from playwright.sync_api import expect, sync_playwright

import qcompiler as qc
from qcompiler.report.ir import Line, packed
from qcompiler.report.page import ir_page
from tests.support.models import ModelBuilder
from tests.support.reports import EXAMPLE, IMAGE, LONG, SCRIPT, troubled
from tests.support.shapes import FLOAT, broken, pictures
from tests.support.shared import zoo_path

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on the PATH")

MARKED_IN_PLOTS = """Bokeh.documents.map((plot) => [...new Set(
    [...plot.all_models].filter((model) => model.data?.node).flatMap(
        (source) => [...source.selected.indices].flatMap((at) => source.data.node[at] ?? []))
)])"""
ZOOMED_TOGETHER = """() => {
    const [timeline, tcm] = Bokeh.documents.map((plot) => plot.roots()[0].x_range);
    return timeline.end - timeline.start < timeline.bounds[1] / 2 && tcm.end === timeline.end;
}"""
HELPERS = """
window.inSight = (e) => e.checkVisibility() && e.offsetWidth > 0 && e.offsetHeight > 0;
window.timeline = () => Bokeh.index.roots[0];
window.bars = () => timeline().model.renderers.flatMap(({ data_source: { data } }, kind) =>
    [...data.node].map((node, at) => {
        const [middle, half] = [data.middle[at], data.length[at] / 2];
        return { kind, node, middle, left: middle - half, right: middle + half, y: data.y[at] };
    }));
window.pixel = (x, y) => {
    const copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(timeline().canvas_view.primary.canvas, -Math.floor(x), -Math.floor(y));
    return [...copy.getImageData(0, 0, 1, 1).data].slice(0, 3);
};
"""
MIDDLE = """(selector) => {
    find(selector).scrollIntoView({ block: "center" });
    const { x, y, width, height } = find(selector).getBoundingClientRect();
    return [x + width / 2, y + height / 2];
}"""
BAR_ON_SCREEN = """(bar) => {
    const { el, frame } = timeline();
    el.scrollIntoView({ block: "center" });
    window.untapped ??= markClicked;
    window.markClicked = (source) => (untapped(source), (window.taps = (window.taps ?? 0) + 1));
    const { x, y } = el.getBoundingClientRect();
    return [x + frame.x_scale.compute(bar.middle), y + frame.y_scale.compute(bar.y)];
}"""
COLOURS = """async ([start, end, lane, times]) => {
    const view = timeline();
    view.model.x_range.setv({ start, end });
    await view.ready;
    const y = view.frame.y_scale.compute(lane);
    return times.map((time) => pixel(view.frame.x_scale.compute(time), y));
}"""
PAPER_AND_INK = r"""["backgroundColor", "color"].map((key) =>
    getComputedStyle(find("section"))[key].match(/\d+/g).reduce((sum, own) => sum + +own, 0))"""
RUNNING_OVER = """[document.documentElement, ...findAll("header, section, .verdict, .graph")]
    .filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.id || e.className || e.tagName)"""
READY = "'ready' in document.body.dataset"
WIDTHS, HEIGHT = (390, 600, 1280), 560


@pytest.fixture(scope="module")
def browser():
    offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    # These spare the browser a third of its CPU time.
    frugal = [
        "--in-process-gpu",
        "--disable-software-rasterizer",
        "--renderer-process-limit=1",
        "--disable-smooth-scrolling",
        "--disable-spell-checking",
        "--js-flags=--max-lazy --no-opt --no-maglev",
        "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess",
    ]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=CHROMIUM, args=offline + frugal)
        window = launched.new_context(viewport={"width": WIDTHS[0], "height": HEIGHT})
        window.set_default_timeout(120_000)
        window.add_init_script(HELPERS)
        yield window


@pytest.fixture(scope="module")
def tab(browser):
    """For every page but the whole report, as a new tab costs more than a small page."""
    return browser.new_page()


@contextmanager
def opened(page, path):
    """Open a file, and fail if it raises, warns, alerts or asks for anything."""
    trouble, own = [], (path.as_uri(), "data:", "blob:")
    listeners = {
        "console": lambda m: m.type in ("error", "warning") and trouble.append(m.text),
        "pageerror": lambda error: trouble.append(error),
        "dialog": lambda dialog: (trouble.append(dialog.message), dialog.dismiss()),
        "request": lambda request: request.url.startswith(own) or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(path.as_uri())
        for frame in page.frames[1:] or page.frames:
            frame.wait_for_function(READY, polling=200)
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert not trouble


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    model = tmp_path_factory.mktemp("page") / f"<img src=x onerror=alert(3)>{LONG[:99]}.tflite"
    model.write_bytes(troubled())
    return qc.compile(model, vtcm_mb=1 / 16)


@pytest.fixture(scope="module")
def whole(browser, context, tmp_path_factory):
    context.report.save(path := tmp_path_factory.mktemp("page") / "report.html")
    with opened(browser.new_page(), path) as page:
        yield page


@pytest.fixture(scope="module", params=WIDTHS)
def page(whole, request):
    """One page serves all tests at all widths, as loading one takes seconds."""
    resize(whole, request.param)
    return whole


def resize(page, width):
    page.set_viewport_size({"width": width, "height": HEIGHT})
    page.wait_for_function("Bokeh.index.roots.every((v) => v.bbox.width === v.el.offsetWidth)")


def texts(page, selector):
    return page.evaluate("(s) => findAll(s).filter(inSight).map((e) => e.innerText)", selector)


def click(page, selector):
    """Click with the mouse, without the waits that make Playwright's own click slow."""
    page.mouse.click(*page.evaluate(MIDDLE, selector))


def fill(page, selector, text):
    page.focus(selector)
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text) if text else page.keyboard.press("Delete")


def test_the_head_gives_the_verdict_and_what_to_do(page, context):
    assert texts(page, ".signatures .key") == context.signatures
    assert page.title().startswith(context.summary.model)
    (verdict,) = texts(page, ".verdict")
    assert "FAILS to compile" in verdict
    assert context.summary.obstacles[0].requirement in verdict
    assert texts(page, ".verdict .next code") == ["qcompiler optimize"]
    assert "[float16-weights]" in texts(page, "#Optimize li")[0]
    assert len(texts(page, ".inexact")) == len(context.summary.inexact_outputs) == 3
    layers, remedies = texts(page, ".costliest .layer"), texts(page, ".costliest .remedy")
    assert len(layers) == len(remedies) == 8
    assert all(layers + remedies)
    assert any(re.fullmatch(r"block_\d+", layer) for layer in layers)


def test_nothing_is_lost_or_runs_over(page, context):
    (fallback,) = context.summary.fallbacks
    for node in (11, fallback.node):
        click(page, f'.graph [data-node="{node}"]')
        assert page.evaluate(RUNNING_OVER) == []
    assert texts(page, "#story .name") == [IMAGE + SCRIPT]
    assert page.locator("img, .report script").count() == 0
    page.keyboard.press("Escape")
    assert page.evaluate(RUNNING_OVER) == []
    assert len(texts(page, ".graph .time")) >= 12
    assert SCRIPT in texts(page, ".graph .reason")[0]
    is_cut = "(e) => e.scrollWidth > e.clientWidth"
    assert not page.evaluate(f"findAll('.graph .time, .reason').some({is_cut})")


def test_the_table_searches_and_sorts_by_keyboard(page):
    headings = texts(page, "#Nodes th")
    assert headings[:4] == ["node", "layer", "op", "shape"]
    assert "fallback" in headings
    fill(page, "#Nodes input", "conv_2d FEATURES/block")
    assert texts(page, "#Nodes output") == ["11 of 17 nodes"]
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert texts(page, "#Nodes .layer") == [f"block_{n}" for n in range(11)]
    page.keyboard.press("Enter")
    assert texts(page, "#Nodes .layer")[:2] == ["block_10", "block_9"]
    page.focus("#Nodes th:last-child")
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert texts(page, "#story h3") == ["Node 9: CONV_2D"]
    page.keyboard.press("Escape")
    fill(page, "#Nodes input", "")
    click(page, "#Nodes th")


@pytest.mark.parametrize("rows", [".graph", ".costliest"])
def test_other_lists_are_reached_by_keyboard(page, rows):
    page.focus(f"{rows} [tabindex='0']")
    for key in ("Home", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    second = page.get_attribute(f"{rows} > :nth-child(2)", "data-node")
    assert texts(page, "#story h3")[0].startswith(f"Node {second}:")
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.dataset.node") == second


def test_the_theme_follows_the_system(page):
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        is_dark = f"(sum < 200) === {str(scheme == 'dark').lower()}"
        page.wait_for_function(f"(sum = pixel(1, 1).reduce((a, b) => a + b), {is_dark})")
        paper, ink = page.evaluate(PAPER_AND_INK)
        assert (paper < 200, ink < 200) == (scheme == "dark", scheme == "light")


def test_tiles_stay_apart_and_leave_no_slivers(page):
    bars = page.evaluate("bars()")
    lanes = [
        sorted((bar for bar in bars if bar["y"] == lane), key=lambda bar: bar["middle"])
        for lane in ("HMX", "DMA")
    ]
    pairs = [(a, b, b["left"] - a["right"]) for lane in lanes for a, b in pairwise(lane)]
    a, b, _ = min((p for p in pairs if p[0]["kind"] == p[1]["kind"]), key=lambda pair: pair[2])
    first, second = page.evaluate(
        COLOURS, [a["left"], b["right"], a["y"], [a["middle"], b["middle"]]]
    )
    assert max(abs(one - other) for one, other in zip(first, second, strict=True)) > 40
    a, _, gap = max(pairs, key=lambda pair: pair[2])
    start, end = a["right"] + gap / 4, a["right"] + gap / 2
    edges = [at + (end - start) * step / 1000 for at in (start, end) for step in range(-4, 5)]
    assert all(
        max(own) - min(own) < 20 for own in page.evaluate(COLOURS, [start, end, a["y"], edges])
    )
    assert page.evaluate(ZOOMED_TOGETHER)
    page.evaluate("timeline().reset()")


def tap(page, bar):
    """Bokeh takes a click soon after another for a double tap, and a slow one for a press."""
    page.evaluate("window.taps = 0")
    for _ in range(20):
        page.mouse.click(*page.evaluate(BAR_ON_SCREEN, bar))
        page.wait_for_timeout(400)
        if page.evaluate("window.taps"):
            return
    pytest.fail("the timeline takes no click")


def test_marks_stay_in_step(page):
    bars = [bar for bar in page.evaluate("bars()") if bar["y"] == "HMX" and bar["node"] == 3]
    assert len(bars) > 1
    page.evaluate(COLOURS, [bars[0]["left"], bars[1]["right"], "HMX", []])
    for bar in bars[:2]:
        tap(page, bar)
        assert texts(page, "#story h3") == ["Node 3: CONV_2D"]
    page.evaluate("timeline().reset()")
    page.wait_for_function(f"JSON.stringify({MARKED_IN_PLOTS}) === '[[3],[3],[3]]'")
    marked = "findAll('#Graph .marked, #Nodes .marked').map((row) => row.dataset.node)"
    assert page.evaluate(marked) == ["3", "3"]

    scrollers = "findAll('#story, aside')"
    page.evaluate(f"{scrollers}.forEach((own) => (own.style.maxHeight = '200px'))")
    assert page.evaluate(f"{scrollers}.some((own) => (own.scrollTop = 1e4, own.scrollTop))")
    page.evaluate("""find('.graph [data-node="4"]').click()""")
    assert page.evaluate(f"{scrollers}.map((own) => own.scrollTop)") == [0, 0]
    page.evaluate(f"{scrollers}.forEach((own) => (own.style.maxHeight = ''))")
    click(page, "#story .close")
    assert not texts(page, "#story, .marked")
    assert page.evaluate(MARKED_IN_PLOTS) == [[]] * 3


def test_more_nodes_of_a_finding_open(page):
    shown, more = len(texts(page, ".chip")), texts(page, ".chips summary")[0]
    click(page, ".chips summary")
    assert len(texts(page, ".chip")) == shown + int(more)
    click(page, ".chips summary")


def test_the_irs_filter_takes_names(page):
    counts = {}
    for sought in ("7", "block_7/relu", "no such", ""):
        fill(page, "#IR input", sought)
        (counts[sought],) = texts(page, "#IR .count")
    assert counts["7"] == counts["block_7/relu"] != counts[""]
    assert counts["no such"] == "Nothing here matches “no such”"


def test_each_signature_has_every_view(whole, context):
    for number, widths in ((1, reversed(WIDTHS)), (0, WIDTHS[:1])):
        click(whole, f'[data-signature="{number}"]')
        whole.wait_for_function(READY, polling=200)
        nodes = context.signature_report(key := context.signatures[number]).nodes
        click(whole, '.graph [data-node="1"]')
        for width in widths:
            resize(whole, width)
            assert texts(whole, ".signatures [aria-current] .key") == [key]
            assert texts(whole, "#Nodes .layer") == [row["layer"] for row in nodes]
            assert texts(whole, "#story .name") == [nodes[1]["name"]]
        assert whole.evaluate(MARKED_IN_PLOTS) == [[1]] * 3
        assert ("only_in_second" in "".join(texts(whole, "#IR .is-marked"))) == bool(number)
        whole.keyboard.press("Escape")


def test_a_page_without_ir_says_why(tab, tmp_path):
    m = ModelBuilder()  # With nothing on the NPU there are no plots, which take time.
    context = qc.compile(m.build(m.custom("Own", [m.input((1,))], m.tensor((1,)))))
    qc.load(context.to_bytes()).report.save(path := tmp_path / "report.html")
    assert "A blob holds none" in path.read_text()
    context.report.save(path, ir=False)
    with opened(tab, path) as page:
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": HEIGHT})
            assert "--no-ir" in texts(page, "#IR")[0]
            assert "blob" not in texts(page, ".report")[0]


@pytest.mark.full
def test_names_stay_text_in_a_plots_tooltip(tab, tmp_path):
    plot = qc.compile(EXAMPLE).report.timeline()
    for source in (renderer.data_source for renderer in plot.figure.renderers):
        source.data["op"] = [IMAGE] * len(source.data["op"])
    (path := tmp_path / "cell.html").write_text(f'<body style="margin:0">{plot._repr_html_()}')
    with opened(tab, path) as page:
        cell = page.frames[1]
        widest = max(cell.evaluate("bars()"), key=lambda bar: bar["right"] - bar["left"])
        page.mouse.move(*cell.evaluate(BAR_ON_SCREEN, widest))
        cell.get_by_text(IMAGE).wait_for()


def test_the_viewer_shows_the_difference_that_python_finds(tab, tmp_path):
    difference = qc.compile(EXAMPLE).report.ir.diff("tfl-lower", "qhpi-tile")
    signs = [line[0] for line in str(difference).splitlines()]
    (path := tmp_path / "cell.html").write_text(difference._repr_html_())
    with opened(tab, path) as page:
        shown = page.frames[1].inner_text(".count")
        assert shown == f"{signs.count('+')} added, {signs.count('-')} removed"


def test_the_viewer_draws_only_what_is_in_sight_of_20000_ops(tab, tmp_path):
    lines = [Line(f'%{n} = qhpi.op "q::Op{n}" (%{n - 1})', (n // 100,)) for n in range(20_000)]
    (path := tmp_path / "ir.html").write_text(ir_page(packed({"big": lines})))
    with opened(tab, path) as page:
        assert page.inner_text(".count") == "20,000 lines"
        page.locator(".listing").evaluate("(listing) => listing.scrollTop = 1e9")
        page.get_by_text("q::Op19999").wait_for()
        assert page.locator(".line").count() < 100
        fill(page, "input", "7-8")
        assert page.inner_text(".count") == "200 lines"
        click(page, ".controls button")
        assert page.locator(".folded").all_inner_texts() == ["100 lines"] * 2


@pytest.mark.full
def test_the_report_of_unet_is_small_and_works(tab, tmp_path):
    qc.compile(zoo_path("unet_int8")).report.save(path := tmp_path / "report.html")
    assert path.stat().st_size < 15e6
    with opened(tab, path) as page:
        page.click('.graph [data-node="3"]')
        assert page.evaluate(MARKED_IN_PLOTS) == [[3]] * 3
        page.click('.stages button:text-is("htp-schedule")')
        assert "htp." in page.locator("#IR .is-marked").last.inner_text()


@pytest.mark.full
def test_an_evaluation_shows_names_as_text(tab, tmp_path):
    rows = qc.evaluate(FLOAT, {IMAGE: broken(SCRIPT)}, pictures(2)[0], layer_samples=1)
    rows.save_html(path := tmp_path / "evaluation.html")
    with opened(tab, path) as page:
        expect(page.locator("#Models tbody tr").nth(1)).to_contain_text(IMAGE)
        expect(page.locator("#Layers tbody tr").first).to_contain_text(SCRIPT)
        assert page.evaluate("Bokeh.documents.length") == 2
