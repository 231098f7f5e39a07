import html
import os
import subprocess

import pytest

from tests.support.needs import program
from tests.support.rows import plain_rows

pytestmark = pytest.mark.release


def test_a_browser_shows_markup_from_the_data_as_text(project, tmp_path):
    markup = "</div><script>document.body.remove()</script><b id=injected>bold</b>"
    project.write("eval.jsonl", [row | {"question": markup} for row in plain_rows(3)])
    project("run")
    offline = ["quic", "background-networking", "component-update", "sync", "gpu"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += [f"--disable-{feature}" for feature in offline] + ["--no-sandbox"] * (os.geteuid() == 0)
    page = (project.run_folder() / "report.html").as_uri()
    document = subprocess.run(
        [program("chromium"), *flags, page], capture_output=True, text=True, check=True, timeout=120
    )
    assert document.stdout.count(html.escape(markup, quote=False)) == 3
    assert "<b id=" not in document.stdout
