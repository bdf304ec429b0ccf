"""The dashboard and the report, in a real Chromium, on runs that the trainer made."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support import CLI, TROUBLED, Troubled, new_run, tiny, train_here, wait_for, widthwise
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.studies.coord_check.run import start as coordinate_check
from widthwise._src.launch.studies.sweep.run import start as sweep
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World

EVIL = """<img src=x onerror="window.hacked=1"> <b>&amp; #?"""
MARKUP = "</script><script>window.hacked=1</script>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def root(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("dashboard") / "runs"
    (marked := root.with_name("marked.txt")).write_text(text.read_text().replace("\n", "<i>\n"))
    train_here(root / "troubled", marked, *TROUBLED, "eval.every=25", kind=Troubled)
    train_here(root / EVIL, text, "optim.lr=0.002", f"eval.prompt={MARKUP}", "eval.sample_tokens=5")
    (new_run(root / "broken", text).path / "config.yaml").write_text("version: 1\nmodel: [")
    small = ("coord_check.widths=[32,64,96,128]", "coord_check.seeds=1", f"coord_check.dir={root / 'check'}")
    coordinate_check(Request(tiny(*small, f"data.train={text}")))
    return root


@contextmanager
def served(root):
    with subprocess.Popen([*CLI, "dashboard", str(root), "--port", "0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def url(root):
    with served(root) as found:
        yield found


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """No script may fail or be injected, and nothing may be fetched from elsewhere."""
    page, errors, asked = browser.new_page(viewport={"width": 1300, "height": 900}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    assert not errors and not page.evaluate("window.hacked")
    assert all(one.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")) for one in asked)
    page.close()


@pytest.fixture(scope="module", params=["live", "report"])
def home(request, root):
    if request.param == "live":
        return request.getfixturevalue("url")
    widthwise("report", root, "--out", out := root.with_name("my report.html"))
    return out.as_uri()


def traces(page, chart="loss"):
    page.wait_for_selector(f'[data-id="{chart}"] .main-svg')
    return {one["name"]: one for one in page.eval_on_selector(f'[data-id="{chart}"] .plot', "node => node.data")}


def names(page):
    return page.locator("td.name")


def test_the_table_sorts_filters_and_compares(page, home):
    page.goto(home)
    expect(names(page)).to_have_count(3)
    expect(page.locator("tr", has_text="broken").locator(".badge")).to_have_text("damaged")
    page.get_by_role("button", name="Loss").click()
    expect(names(page)).to_have_text(["troubled", EVIL, "broken"])
    page.get_by_label("Filter").fill("finished")
    expect(names(page)).to_have_count(2)
    for name in ("troubled", EVIL):
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("button", name="Compare 2").click()
    expect(page.locator(".settings tr", has_text="optim.lr").locator("td")).to_have_text(["optim.lr", "0.01", "0.002"])
    expect(page.locator(".settings")).not_to_contain_text("model.width")
    expect(page.locator('[data-id="loss"] .legendtext')).to_have_count(2)
    assert set(page.locator('[data-id="loss"] .legendtext').all_text_contents()) == {"troubled", EVIL}


def test_a_run_gives_its_verdict_and_a_spike_opens_to_its_text(page, home):
    page.goto(f"{home}#/run?name=troubled")
    expect(page.locator(".verdict h2")).to_contain_text("Recovered from 2 spikes and 1 divergence")
    drawn = traces(page)
    assert drawn["spike"]["x"] == [60, 100] and max(drawn["abandoned"]["y"]) > 2 * drawn["training"]["y"][-1]
    assert drawn["training"]["x"] == list(range(1, 151)) and set(traces(page, "gradient")["clip"]["y"]) == {1}
    mark = page.locator('[data-id="loss"] .trace.scatter').nth(4).locator(".point").first.bounding_box()
    page.mouse.click(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    opened = page.locator(".events details[open]")
    expect(opened).to_contain_text("Skipped step 60")
    expect(opened).to_contain_text("marked.txt")
    assert "<i>" in opened.inner_text() and not opened.locator("i").count()


def test_an_address_holds_the_axis_the_smoothing_the_scale_and_the_zoom(page, home):
    page.goto(f"{home}#/run?name=troubled&smooth=0")
    rough = traces(page)["training"]["y"]
    page.get_by_role("button", name="tokens", exact=True).click()
    expect(page.locator('[data-id="loss"] .xtitle')).to_have_text("tokens")
    page.get_by_label("Log y").check()
    page.get_by_label("Smoothing").fill("0.9")
    box = page.locator('[data-id="loss"] .nsewdrag').bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 60, steps=5)
    page.mouse.up()
    page.wait_for_url("**from=*")
    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    line = traces(page)["training"]
    assert line["y"][line["x"].index(60 * 256)] < rough[59] / 2
    layouts = page.eval_on_selector_all(".js-plotly-plot", "nodes => nodes.map(node => node.layout)")
    assert layouts[0]["yaxis"]["type"] == "log"
    assert all(one["xaxis"]["range"] == pytest.approx([0.3 * 38400, 0.6 * 38400], rel=0.2) for one in layouts)


def test_names_and_samples_stay_text_on_a_phone_in_the_dark(page, home):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(home)
    page.get_by_role("button", name="Dark").click()
    for step in (EVIL, "Studies", "check"):
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.get_by_role("link", name=step, exact=True).click()
        if step == EVIL:
            expect(page.locator("h1")).to_have_text(EVIL)
            expect(page.locator("pre b")).to_have_text(MARKUP)
    expect(page.locator(".verdict h2")).to_contain_text("from width 32 to 128")
    expect(page.locator(".subplot")).to_have_count(3)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 26)"
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_damaged_run_says_why(page, home):
    page.goto(f"{home}#/run?name=broken")
    expect(page.locator(".verdict")).to_contain_text("is not a run's config")


def test_an_empty_page_gives_the_command_and_then_follows_a_run(page, tmp_path, text):
    with served(tmp_path) as address:
        page.goto(address)
        expect(page.locator(".empty pre")).to_contain_text("widthwise train")
        folder = new_run(tmp_path / "live", text, "train.steps=40")

        class Watched(Trainer):
            def backward(self):
                if self.progress.step == 10:
                    page.get_by_role("link", name="live").click()
                if self.progress.step in (10, 25):
                    expect(page.locator(".facts dd").nth(1)).to_have_text(str(self.progress.step))
                    expect(page.locator("h1 + .badge")).to_have_text("running")
                    assert traces(page)["training"]["x"][-1] == self.progress.step
                return super().backward()

        with folder.locked():
            Watched(folder.config(), folder, World()).run()
        expect(page.locator("h1 + .badge")).to_have_text("finished")


def y_range(page):
    page.wait_for_selector('[data-id="loss"] .main-svg')
    return page.eval_on_selector('[data-id="loss"] .plot', "node => node.layout.yaxis.range")


def test_compare_gives_outcomes_hides_by_address_and_is_not_flattened_by_a_huge_loss(page, tmp_path, text):
    wild = ("optim.lr=5", "optim.weight_decay=0", "train.steps=60", "model.depth=1", "health.patience=12")
    train_here(tmp_path / "cured", text, *wild)
    train_here(tmp_path / "wrecked", text, *wild, "health.enabled=false")
    with served(tmp_path) as address:
        page.goto(address)
        expect(page.locator("tr", has_text="wrecked").locator(".health")).to_have_text("diverged")
        page.goto(f"{address}#/compare?run=cured&run=wrecked")
        cured = page.locator(".outcomes tr", has_text="cured")
        expect(cured).to_contain_text("0.0313 (lowered from 5)")
        expect(cured.locator(".best")).to_be_visible()
        assert y_range(page)[1] < 12 < max(traces(page)["wrecked"]["y"]) / 2
        page.locator('[data-id="loss"] .legendtoggle').last.click()
        page.wait_for_url("**hide=wrecked*")
        box = page.locator('[data-id="loss"] .nsewdrag').bounding_box()
        page.mouse.move(box["x"] + 100, box["y"] + 0.4 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 101, box["y"] + 0.8 * box["height"], steps=5)
        page.mouse.up()
        page.wait_for_url("**y.loss=*")
        zoomed = y_range(page)
        page.reload()
        assert y_range(page) == pytest.approx(zoomed, rel=1e-3) and zoomed[1] - zoomed[0] < 4
        assert traces(page)["wrecked"]["visible"] == "legendonly"
        expect(page.get_by_label("Show wrecked")).not_to_be_checked()


def test_a_report_of_a_study_opens_on_it_on_a_phone_with_no_storage(page, root, tmp_path, text):
    options = ("sweep.lrs=[0.01]", "sweep.widen=0", "sweep.steps=10", f"sweep.dir={tmp_path / 'sweep'}")
    result = sweep(Request(tiny(*options, f"data.train={text}")))
    page.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw new Error('denied'); } })")
    page.set_viewport_size({"width": 375, "height": 700})
    widthwise("report", result["dir"], "--out", out := tmp_path / "sweep.html")
    page.goto(out.as_uri())
    expect(page.locator(".verdict pre")).to_have_text(result["command"])
    expect(page.locator(".verdict")).to_contain_text("Correction x0.812")
    expect(page.locator("#live")).to_be_visible()
    column = page.get_by_role("button", name="Validation").bounding_box()
    assert column["x"] + column["width"] < 375

    widthwise("report", root / "check", "--out", out := tmp_path / "check.html")
    page.goto(out.as_uri())
    expect(page.locator(".settings tr", has_text="logits").locator("td")).to_have_count(4)
    page.get_by_role("button", name="Dark").click()
    first_line = "document.querySelector('.js-plotly-plot').data[0].line.color.match(/\\d+/g).map(Number)"
    wait_for(lambda: page.locator(".js-plotly-plot").count() and page.evaluate(first_line)[1] > 100)


def test_a_saved_plot_can_be_downloaded_and_offers_no_upload(page, root):
    (saved,) = (root / "check").glob("*.html")
    page.goto(saved.as_uri())
    expect(page.locator(".modebar-btn[data-title*=Download]")).to_have_count(1)
    expect(page.locator(".modebar-btn[data-title*=Share]")).to_have_count(0)


def test_a_studys_saved_page_is_the_dashboards_on_a_phone_and_in_the_dark(page, tmp_path, text):
    options = ("sweep.lrs=[0.0005,0.002,0.01]", "sweep.widen=0", "sweep.steps=30", f"sweep.dir={tmp_path / 'sweep'}")
    result = sweep(Request(tiny(*options, f"data.train={text}")))
    page.set_viewport_size({"width": 390, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(Path(result["plot"]).as_uri())
    expect(page.locator("td.varied")).to_have_text(["0.0005", "0.002", "0.01"])  # as numbers, and not as their names
    expect(page.locator("tr", has=page.locator(".best")).locator("td.varied")).to_have_text("0.01")
    page.get_by_role("button", name="optim.").click()
    expect(page.locator("td.varied")).to_have_text(["0.01", "0.002", "0.0005"])
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_zooming_fits_the_loss_axis_and_no_labels_overlap(page, home):
    page.goto(f"{home}#/run?name=troubled&from=130&to=150")
    training = traces(page)["training"]
    inside = [y for x, y in zip(training["x"], training["y"], strict=True) if x >= 130]
    low, high = y_range(page)
    assert low < min(inside) and max(inside) < high < low + 1
    page.goto(f"{home}#/run?name=troubled")
    traces(page, "gradient")
    boxes = [tick.bounding_box() for tick in page.locator('[data-id="gradient"] .ytick text').all()]
    boxes.sort(key=lambda box: box["y"])
    assert len(boxes) > 1 and all(upper["y"] + upper["height"] <= lower["y"] for upper, lower in pairwise(boxes))


def test_settings_get_few_digits_and_commands_no_backticks(page, home):
    page.goto(home)
    assert page.evaluate("distinctly([0.1 + 0.2, 0.0031622776601683794, 7])") == ["0.3", "0.003162", "7"]
    assert page.evaluate("distinctly([0.100001, 0.100002])") == ["0.100001", "0.100002"]
    drawn = page.evaluate("el('p', {}, prose('Run `widthwise <sweep>` now')).innerHTML")
    assert drawn == "Run <code>widthwise &lt;sweep&gt;</code> now"


def test_a_dead_run_does_not_flatten_the_others(page, home):
    page.goto(home)
    lines = "[['a', [2.2, 2.0]], ['b', [2.3, 2.1]], ['dead', [5, 9]]].map(([run, y]) => ({ y, meta: { run } }))"
    low, high = page.evaluate(f"usefulRange({lines}, ['dead'])")
    assert 1.9 < low < 2.0 and 2.3 < high < 2.4
