import html
import json
import re
import shutil
import subprocess

import pytest

import kerbsight
from support import TINY_SETTINGS

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
CHROMIUM_FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
PROBE_SCRIPT = """<script>addEventListener("load", () => {
  const countVisible = selector =>
    [...gallery.querySelectorAll(".image " + selector)].filter(b => b.offsetParent).length;
  const countBoxesAt = value => {
    slider.value = value;
    slider.dispatchEvent(new Event("input"));
    return [countVisible(".detection"), countVisible(".missed"), countVisible(".ground-truth")];
  };
  document.title = JSON.stringify({
    low: countBoxesAt(-1), high: countBoxesAt(1),
    score: document.getElementById("score").textContent,
    text: document.body.textContent, injected: Boolean(window.injected),
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    maxHeaderHeight: Math.max(...[...document.querySelectorAll("th:first-child")].map(th => {
      const range = document.createRange();
      range.selectNodeContents(th);
      return th.textContent.includes(" ") ? 0 : range.getBoundingClientRect().height;
    })),
    requests: performance.getEntriesByType("resource").length,
  });
})</script>"""
MARKUP_CLASS_NAME = "<script>window.injected=1</script>$x^{$"


def probe_in_browser(report, directory):
    (directory / "probed.html").write_text(report.read_text("utf-8") + PROBE_SCRIPT, "utf-8")
    command = [
        CHROMIUM,
        *CHROMIUM_FLAGS.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={directory}/profile",
    ]
    process = subprocess.run(
        [*command, (directory / "probed.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", process.stdout, re.S)[1]))


needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def page(converged_run, tmp_path_factory):
    return probe_in_browser(converged_run / "report.html", tmp_path_factory.mktemp("browser"))


@needs_browser
def test_page_shows_the_map(page, converged_run):
    assert page["score"] == f"{json.loads((converged_run / 'result.json').read_text())['map']:.1f}"


@needs_browser
def test_page_is_self_contained(page):
    assert (page["broken"], page["requests"]) == (0, 0)


@needs_browser
def test_class_names_do_not_wrap(page):
    assert 0 < page["maxHeaderHeight"] < 25


@needs_browser
def test_slider_filters_detections(page):
    (detections_low, missed_low, gt_count), (detections_high, missed_high, _) = page["low"], page["high"]
    assert detections_low > detections_high == 0
    assert missed_low < missed_high == gt_count


@needs_browser
def test_user_names_are_escaped(synthetic_dataset, tmp_path):
    settings = TINY_SETTINGS | {
        "search.population": 3,
        "search.iterations": 0,
        "data.merge": {"Car": MARKUP_CLASS_NAME},
    }
    kerbsight.tune(synthetic_dataset, out=tmp_path / "=1+1 & <b>", epochs=0.1, settings=settings)
    page = probe_in_browser(tmp_path / "=1+1 & <b>/report.html", tmp_path)
    assert MARKUP_CLASS_NAME in page["text"] and "=1+1 & <b>" in page["text"] and "The search" in page["text"]
    assert (page["injected"], page["broken"]) == (False, 0)


def test_missing_report_is_regenerated(converged_run, tmp_path):
    def read_tables(path):
        return re.findall("<table.*?</table>", path.read_text("utf-8"), re.S)

    run = shutil.copytree(converged_run, tmp_path / "moved")
    (run / "report.html").unlink()
    assert kerbsight.report(run) == kerbsight.report(run) == {"files": [str(run / "report.html")]}
    assert read_tables(run / "report.html") == read_tables(converged_run / "report.html") != []


def test_existing_report_is_not_overwritten(converged_run, synthetic_dataset):
    with pytest.raises(kerbsight.KerbsightError, match="will not be overwritten"):
        kerbsight.report(converged_run, data=synthetic_dataset)
