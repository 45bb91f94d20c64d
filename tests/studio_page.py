"""Starts the studio, and drives its page with the mouse and keyboard in headless Chromium."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=OFFLINE_FLAGS)


@contextmanager
def start_studio_process(image_directory, *options):
    """Yield the printed URL. On exit the server is killed, so it runs no cleanup."""
    command = [sys.executable, "-m", "petdino_cli", "studio", *map(str, [image_directory, *options])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


class StudioPage:
    """Coordinates are in image pixels."""

    def __init__(self, browser, url):
        self.errors = []
        self.page = browser.new_page(viewport={"width": 1366, "height": 768})
        self.page.set_default_timeout(60_000)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(url)
        self.wait_until_idle()

    def close(self):
        self.page.close()

    def wait_until_idle(self):
        self.page.wait_for_selector("body[aria-busy=false]")
        assert not self.errors

    def reload_page(self):
        self.page.reload()
        self.wait_until_idle()

    def get_screen_point(self, x, y):
        image = self.page.locator("#image")
        bounds = image.bounding_box()
        scale = bounds["width"] / float(image.get_attribute("width"))
        return bounds["x"] + x * scale, bounds["y"] + y * scale

    def draw_negative(self, *box):
        self.page.keyboard.down("Shift")
        self.drag_mouse(*box)
        self.page.keyboard.up("Shift")

    def drag_mouse(self, x1, y1, x2, y2, wait=True):
        self.page.mouse.move(*self.get_screen_point(x1, y1))
        self.page.mouse.down()
        self.page.mouse.move(*self.get_screen_point(x2, y2), steps=2)
        self.page.mouse.up()
        if wait:
            self.wait_until_idle()

    def select_box(self, x1, y1, x2, y2):
        self.page.mouse.click(*self.get_screen_point((x1 + x2) / 2, (y1 + y2) / 2))

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def replace_text(self, selector, text):
        self.page.click(selector)
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.type(text)

    def add_class(self, name):
        self.replace_text("#new-class", name)
        self.press_keys("Enter", "Escape")

    def submit_dialog(self, dialog_name, path):
        """Return the text of the result or of the error."""
        self.page.click(f"#show-{dialog_name}")
        self.replace_text(f"#{dialog_name}-dialog [name=path]", str(path))
        self.page.keyboard.press("Enter")
        return self.close_dialog()

    def close_dialog(self):
        text = self.page.inner_text("#result-dialog[open], dialog[open] .error:not(:empty)")
        self.page.click("dialog[open] .cancel")
        self.wait_until_idle()
        return text

    def get_boxes(self, kind):
        """Return the sorted boxes of one `kind`: detection, example, accepted or not."""
        script = """selector => [...document.querySelectorAll(selector)].map(element => element.getBBox())
            .map(({ x, y, width, height }) => [x, y, x + width, y + height])"""
        return sorted(self.page.evaluate(script, f"#boxes .{kind}"))  # One call, so no render can intervene.

    def get_class_names(self):
        return [name_input.input_value() for name_input in self.page.locator("#classes .name").all()]

    def get_count(self):
        return int(self.page.inner_text("#count"))
