"""The report in a real browser."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import pytest

import keyfold as kf

MARKUP = [
    "<script>document.title='run'</script>",
    '<img src=x onerror="alert(1)">',
    "a & b $x_$",
    "</td></table>" + "w" * 90,
]

# The page sits in a frame of the wanted width, since a headless window cannot be as narrow as a phone.
PROBE = """<iframe src="report.html" style="width: %dpx; height: 800px; border: 0"></iframe><pre></pre><script>
onload = () => { const page = frames[0].document, images = [...page.images];
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    broken: images.filter(image => !image.naturalWidth).length,
    outside: [...page.querySelectorAll("[src], link, script")].filter(e => !(e.src || "").startsWith("data:")).length,
    images: images.length,
    first: page.querySelector("section").innerText,
    classes: [...page.querySelectorAll(".classes td:first-child")].map(cell => cell.textContent) }) }
</script>"""


@pytest.fixture(scope="module")
def folder(trained, small_data, tmp_path_factory):
    data = replace(small_data, classes=(*MARKUP, *small_data.classes[len(MARKUP) :]))
    models = {"<b>plain</b>": lambda x: trained("plain")(x), "robust $^$ 模型": lambda x: trained("robust")(x)}
    surrogates = [trained("kda"), trained("plain"), trained("robust")]
    report = kf.audit(models, data, ["linf:0.1", "l2:1"], effort="quick", limit=20, surrogates=surrogates[:1])
    report.save(folder := tmp_path_factory.mktemp("page"))
    return folder


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_fits_is_self_contained_and_keeps_names_as_text(folder, tmp_path, width):
    (folder / "probe.html").write_text(PROBE % width)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert (seen["overflow"], seen["broken"], seen["outside"]) == (0, 0, 0) and seen["images"] > 10
    assert set(MARKUP) <= set(seen["classes"])
    figure = json.loads((folder / "report.json").read_text())["robust_accuracy"]["white_box"]
    assert "<b>plain</b>" in seen["first"] and f"{figure:.1%}" in seen["first"]
