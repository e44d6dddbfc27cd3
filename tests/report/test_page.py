"""The report and the notebook's views, in a real browser."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import qcompiler as qc
from qcompiler.report.ir import Line, packed
from qcompiler.report.page import ir_page
from tests.support.reports import EXAMPLE, FORMULA, IMAGE, SCRIPT, hostile
from tests.support.shapes import FLOAT, broken, pictures
from tests.support.shared import model_path, zoo_path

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
WIDEST_BAR = """() => {
    const view = Bokeh.index.roots[0];
    const sources = view.model.renderers.map((renderer) => renderer.data_source.data);
    const bars = sources.flatMap(({ node, left, right, lane }) =>
        [...node].map((own, at) => [right[at] - left[at], own, left[at], lane[at]]));
    const [width, node, left, lane] = bars.sort((a, b) => b[0] - a[0])[0];
    const { x, y } = view.el.getBoundingClientRect();
    const { x_scale, y_scale } = view.frame;
    return [node, x + x_scale.compute(left + width / 2), y + y_scale.compute(lane)];
}"""


@pytest.fixture(scope="module")
def browser():
    offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@contextmanager
def opened(browser, path):
    """Open a page, and fail if it raises, warns, alerts or asks for anything."""
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.set_default_timeout(120_000)
    page.on("console", lambda m: m.type in ("error", "warning") and trouble.append(m.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    own = (path.as_uri(), "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or trouble.append(request.url))
    page.goto(path.as_uri())
    for frame in page.frames[1:] or page.frames:
        frame.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert not trouble


def point_at_widest_bar(page):
    page.locator("#Timeline").scroll_into_view_if_needed()
    node, x, y = page.evaluate(WIDEST_BAR)
    page.mouse.move(x, y)
    return node, x, y


def test_a_click_marks_a_node_in_every_view_of_mobilenet(browser, tmp_path):
    context = qc.compile(model_path("mobilenet_v2_224_int8"))
    context.report.save(path := tmp_path / "report.html")
    nodes = context.report.nodes
    node = next(row["node"] for row in nodes if row["op"] == "DEPTHWISE_CONV_2D")
    with opened(browser, path) as page:
        page.click(f'.graph [data-node="{node}"]')
        assert page.inner_text("#story h3") == f"Node {node}: DEPTHWISE_CONV_2D"
        for view in ("#Graph", "#Nodes"):
            assert page.get_attribute(f"{view} .marked", "data-node") == str(node)
        assert page.evaluate(MARKED_IN_PLOTS) == [[node]] * 3
        assert "DEPTHWISE_CONV_2D" in page.locator("#IR .is-marked").last.inner_text()

        page.keyboard.press("Escape")
        assert page.evaluate(MARKED_IN_PLOTS) == [[]] * 3
        node, x, y = point_at_widest_bar(page)
        page.mouse.click(x, y)
        expect(page.locator("#Graph .marked")).to_have_attribute(
            "data-node", str(node), timeout=60_000
        )

        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + (100 if x < 500 else -100), y, steps=3)
        page.mouse.up()
        page.wait_for_function(ZOOMED_TOGETHER)

        page.click('#Nodes th:text-is("MACs")')
        most = max(row["macs"] for row in nodes)
        assert nodes[int(page.get_attribute("#Nodes tbody tr", "data-node"))]["macs"] == most


def test_names_stay_text_in_the_page(browser, tmp_path):
    (model := tmp_path / "<img src=x onerror=alert(3)>.tflite").write_bytes(hostile())
    qc.compile(model).report.save(path := tmp_path / "report.html")
    with opened(browser, path) as page:
        assert page.title().startswith(model.name)
        for node, name in enumerate([SCRIPT, FORMULA, IMAGE]):
            page.click(f'.graph [data-node="{node}"]')
            assert page.inner_text("#story .name") == name
        assert SCRIPT in page.inner_text("#Findings")
        assert SCRIPT in page.inner_text("#IR")
        assert page.locator("img, .report script").count() == 0


def test_names_stay_text_in_a_plots_tooltip(browser, tmp_path):
    plot = qc.compile(EXAMPLE).report.timeline()
    for source in (renderer.data_source for renderer in plot.figure.renderers):
        source.data["op"] = [IMAGE] * len(source.data["op"])
    (path := tmp_path / "cell.html").write_text(f'<body style="margin:0">{plot._repr_html_()}')
    with opened(browser, path) as page:
        cell = page.frames[1]
        page.mouse.move(*cell.evaluate(WIDEST_BAR)[1:])
        cell.get_by_text(IMAGE).wait_for()


def test_the_viewer_shows_the_difference_that_python_finds(browser, tmp_path):
    difference = qc.compile(EXAMPLE).report.ir.diff("tfl-lower", "qhpi-tile")
    signs = [line[0] for line in str(difference).splitlines()]
    (path := tmp_path / "cell.html").write_text(difference._repr_html_())
    with opened(browser, path) as page:
        shown = page.frames[1].inner_text(".count")
        assert shown == f"{signs.count('+')} added, {signs.count('-')} removed"


def test_the_viewer_draws_only_what_is_in_sight_of_20000_ops(browser, tmp_path):
    lines = [Line(f'%{n} = qhpi.op "q::Op{n}" (%{n - 1})', (n // 100,)) for n in range(20_000)]
    (path := tmp_path / "ir.html").write_text(ir_page(packed({"big": lines})))
    with opened(browser, path) as page:
        assert page.inner_text(".count") == "20,000 lines"
        page.locator(".listing").evaluate("(listing) => listing.scrollTop = 1e9")
        page.get_by_text("q::Op19999").wait_for()
        assert page.locator(".line").count() < 100
        page.fill("input", "7-8")
        assert page.inner_text(".count") == "200 lines"
        page.click("text=/^Fold$/")
        assert page.locator(".folded").all_inner_texts() == ["100 lines"] * 2


@pytest.mark.full
def test_the_report_of_unet_is_small_and_works(browser, tmp_path):
    qc.compile(zoo_path("unet_int8")).report.save(path := tmp_path / "report.html")
    assert path.stat().st_size < 15e6
    with opened(browser, path) as page:
        page.click('.graph [data-node="3"]')
        assert page.evaluate(MARKED_IN_PLOTS) == [[3]] * 3
        page.click('.stages button:text-is("htp-schedule")')
        assert "htp." in page.locator("#IR .is-marked").last.inner_text()


@pytest.mark.full
def test_an_evaluation_shows_names_as_text(browser, tmp_path):
    rows = qc.evaluate(FLOAT, {IMAGE: broken(SCRIPT)}, pictures(2)[0], layer_samples=1)
    rows.save_html(path := tmp_path / "evaluation.html")
    with opened(browser, path) as page:
        expect(page.locator("#Models tbody tr").nth(1)).to_contain_text(IMAGE)
        expect(page.locator("#Layers tbody tr").first).to_contain_text(SCRIPT)
        assert page.evaluate("Bokeh.documents.length") == 2
