"""A headless Chromium that fails a test on any console message or request."""

import os
import shutil
from itertools import count

import pytest
from playwright.sync_api import sync_playwright

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def page():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if found is None:
        stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        stop("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=_OFFLINE, timeout=120_000)
        yield browser.new_page(viewport={"width": 1280, "height": 900})


@pytest.fixture(scope="module")
def opened(page, tmp_path_factory):
    folder, trouble = tmp_path_factory.mktemp("pages"), []
    files = (folder / f"{number}.html" for number in count())
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.message))
    page.on("request", lambda request: trouble.append(request.url))

    def open_page(html):
        file = next(files)
        file.write_text(html, encoding="utf-8")
        trouble.clear()
        page.goto(file.as_uri(), timeout=120_000)
        assert trouble == [file.as_uri()]
        return page

    return open_page
