import os
import shutil
from functools import cache

import pytest
import tiny
from huggingface_hub import constants
from hypothesis import settings
from project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    os.environ["HF_HOME"] = constants.HF_HOME  # downloaded models stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda architecture: tiny.save_model(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture
def browse():
    """Opens a page offline, and checks that it runs nothing, asks for nothing and fits its window."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("It needs Chromium.")
    from playwright.sync_api import sync_playwright

    def opened(path, width, scheme):
        page, requests = (
            browser.new_page(
                viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True, bypass_csp=True
            ),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and page.locator("script, img, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield opened


@pytest.fixture
def project(tmp_path, model_folder):
    return Project(tmp_path, model_folder("llama-tied"))
