import os
import re
import shutil
import subprocess

import pytest

from support.data import write_photos
from support.runs import settings_for, whole_run
from tpuflow.components.report import charts

CLASSES = {
    "<script>": (200, 0, 0),
    "<img src=x onerror=alert(1)>": (0, 200, 0),
    "{{ 7*7 }}": (0, 0, 200),
}


def open_in_chromium(page, profile):
    """Return the page as the browser has built it, and its console's messages."""
    assert shutil.which("chromium"), "install Debian's chromium"
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, f"--user-data-dir={profile}", f"file://{page}"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return done.stdout, re.findall(r"CONSOLE.*", done.stderr)


@pytest.mark.full
def test_the_report_opens_cleanly_and_names_stay_text(tmp_path):
    result = dict(whole_run(settings_for(write_photos(tmp_path / "<b>", 90, CLASSES), tmp_path)))
    page, console = open_in_chromium(result["report"], tmp_path / "profile")
    assert not console
    assert not re.search(r"<script|<img|/<b>", page)
    assert "<th>&lt;script&gt;</th>" in page and "<th>{{ 7*7 }}</th>" in page
    assert page.count("<svg") == 7 and result["reason"] in page

    (tmp_path / "broken.html").write_text("<script>missing()</script>")
    assert open_in_chromium(tmp_path / "broken.html", tmp_path / "profile")[1]


@pytest.mark.parametrize("values", [[0.0], [3e-7, 1e-7], [1e9 / (n + 1) for n in range(100_000)]])
def test_any_curve_fits_its_frame(values):
    chart = charts.line_chart("x", {"": list(zip(range(1, len(values) + 1), values, strict=True))})
    assert 0 < len(chart.lines[""]) <= charts.MAX_POINTS
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in chart.lines[""])
