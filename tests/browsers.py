"""Drive the review page in a headless browser, opened from a file: URL as users open it."""

import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

_EXECUTABLES = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}
in_every_browser = pytest.mark.parametrize("browser_name", list(_EXECUTABLES))
DEFAULT_WINDOW_SIZE = (1366, 860)
_TIMEOUT_SECONDS = 60
_CHROMIUM_FLAGS = ("headless", "disable-gpu", "disable-background-networking", "disable-component-update")
_RECORD_ERRORS = """window.errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("unhandledrejection", (event) => errors.push(`${event.reason}`));"""


def start_browser(name, download_directory):
    """Return a WebDriver. Both executables' paths are given, so Selenium downloads nothing."""
    browser_names, driver_name = _EXECUTABLES[name]
    browser_path, driver_path = next(filter(None, map(shutil.which, browser_names)), None), shutil.which(driver_name)
    if not (browser_path and driver_path):
        pytest.skip(f"needs {browser_names[0]} and {driver_name} on PATH")
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = browser_path
        options.add_argument("-headless")
        options.set_preference("browser.download.folderList", 2)
        options.set_preference("browser.download.dir", str(download_directory))
        options.set_preference("browser.download.alwaysOpenPanel", False)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_CHROMIUM_FLAGS, *(["no-sandbox"] if is_root else [])):
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(download_directory)})
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


class Page:
    """A page object for index.html. Elements are addressed by CSS selector."""

    def __init__(self, driver, download_directory):
        self.driver, self.download_directory, self.run_script = driver, download_directory, driver.execute_script
        driver.set_window_size(*DEFAULT_WINDOW_SIZE)

    def load(self, output_directory):
        self.driver.get((output_directory / "index.html").as_uri())
        self.run_script(_RECORD_ERRORS)
        return self

    def reload(self):
        self.driver.refresh()
        self.run_script(_RECORD_ERRORS)

    def replace_storage(self, items=None):
        """Reload with only `items` in localStorage, as in another reviewer's browser."""
        self.clear_storage()
        self.run_script("Object.assign(localStorage, arguments[0])", items or {})
        self.reload()

    def get_storage(self):
        return self.run_script("return { ...localStorage }")

    def clear_storage(self):
        self.run_script("localStorage.clear(); sessionStorage.clear()")

    def get_errors(self):
        """Return the uncaught exceptions and the network requests since the page loaded."""
        urls = self.run_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
        return self.run_script("return window.errors ?? []") + [url for url in urls if url.startswith("http")]

    def wait_until(self, condition):
        return WebDriverWait(self.driver, _TIMEOUT_SECONDS, 0.05).until(lambda _: condition())

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def create_actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def click(self, selector):
        self.run_script("document.querySelector(arguments[0]).scrollIntoView({block: 'nearest'})", selector)
        self.create_actions().click(self.find_element(selector)).perform()

    def press_keys(self, *keys):
        self.create_actions().send_keys(*keys).perform()

    def select_option(self, selector, value):
        Select(self.find_element(selector)).select_by_value(value)

    def get_texts(self, selector):
        """Return the text of each visible match."""
        script = """return [...document.querySelectorAll(arguments[0])].filter((element) => element.checkVisibility())
            .map((element) => element.innerText.replace(/\\s+/g, " ").trim())"""
        return self.run_script(script, selector)

    def get_text(self, selector):
        return " ".join(self.get_texts(selector))

    def get_value(self, selector):
        return self.find_element(selector).get_property("value")

    def is_unobscured(self, selector):
        """Return whether the element is at least 100 px wide, and topmost near both ends of its diagonal."""
        script = """const element = document.querySelector(arguments[0]), box = element.getBoundingClientRect();
            const points = [[box.left + 4, box.top + 4], [box.right - 4, box.bottom - 4]];
            return box.width >= 100 && points.every((point) => element.contains(document.elementFromPoint(...point)))"""
        return self.run_script(script, selector)

    def get_study_names(self):
        return self.get_texts("tbody b")

    def get_marks(self):
        rows = zip(self.get_study_names(), self.get_texts("tbody .mark"), strict=True)
        return {name: mark for name, mark in rows if mark}

    def get_cursor_mm(self):
        return [int(value) for value in re.search(r"(\S+), (\S+), (\S+) mm$", self.get_text("#readout")).groups()]

    def get_pixels(self, figure=".large"):
        """Return one plane's canvas as an RGB array."""
        url = self.run_script("return document.querySelector(arguments[0]).toDataURL()", f"figure{figure} canvas")
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA"), int)
        return pixels[..., :3] * pixels[..., 3:] // 255

    def open_study(self, name, *, wait_for_slices=True):
        names = self.run_script("return [...document.querySelectorAll('tbody b')].map((name) => name.textContent)")
        self.click(f"tbody tr:nth-child({names.index(name) + 1}) b")
        if wait_for_slices:
            self.wait_until(lambda: self.get_text("#readout"))

    def wait_until_enabled(self, selector):
        self.wait_until(self.find_element(selector).is_enabled)

    def mark_study(self, name, mark, note=""):
        self.open_study(name, wait_for_slices=False)
        self.wait_until_enabled(f"#{mark}")
        self.click(f"#{mark}")
        self.find_element("#note").send_keys(note, Keys.ENTER)

    def set_reviewer(self, name):
        self.run_script("const input = document.getElementById('reviewer'); input.focus(); input.select()")
        self.press_keys(name, Keys.ENTER)

    def export_marks(self, path):
        self.click("#export")
        download = self.download_directory / "marks.tsv"
        self.wait_until(lambda: list(self.download_directory.iterdir()) == [download] and download.stat().st_size)
        return shutil.move(download, path)

    def import_marks(self, path):
        """Import a marks file, and return the page's notice."""
        self.run_script("document.getElementById('notice').hidden = true")
        self.find_element("#import-file").send_keys(str(path))
        return self.wait_until(lambda: self.get_text("#notice-text"))
