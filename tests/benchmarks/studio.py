"""The studio's latency in Chromium: python tests/benchmarks/studio.py [--model M] [--screenshot FILE]

Latency is the time from releasing the mouse to the new count. The first box is drawn as soon as the image appears.
Three more follow while the next image is being prefetched, and three after the prefetch has finished.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from skimage import data

sys.path.insert(0, str(Path(__file__).parents[1]))
from studio_page import StudioPage, launch_chromium, start_studio_process

COIN_BOXES = [(129, 28, 181, 75), (304, 15, 366, 72), (251, 96, 296, 144), (18, 233, 76, 289), (315, 156, 380, 218)]
COIN_BOXES += [(181, 101, 229, 147), (220, 241, 268, 288)]
DELAY_SECONDS = [0, 0, 0, 0, 4, 1, 1]
LATENCY_SCRIPT = """() => {
  addEventListener("pointerup", () => (window.releaseTime = performance.now()), true);
  new MutationObserver(() => {
    if (document.body.ariaBusy === "false") window.latency = performance.now() - window.releaseTime;
  }).observe(document.body, { attributeFilter: ["aria-busy"] });
}"""


def write_images(directory, image_count):
    directory.mkdir()
    for index in range(image_count):
        path = directory / f"coins-{index + 1:04}.jpg"
        if index < 8:
            Image.fromarray(data.coins()).rotate(90 * index, expand=True).save(path, quality=95)
        else:
            path.hardlink_to(directory / "coins-0001.jpg")
    return directory


def measure_latency(browser, directory, model):
    start_time = time.perf_counter()
    with start_studio_process(directory, "--model", model, "--port", 0, "--work", f"{directory}-work") as url:
        startup_seconds = time.perf_counter() - start_time
        studio = StudioPage(browser, url)
        load_ms = studio.page.evaluate("performance.now()")
        studio.page.evaluate(LATENCY_SCRIPT)
        latencies = []
        for box, delay in zip(COIN_BOXES, DELAY_SECONDS, strict=True):
            time.sleep(delay)
            studio.drag_mouse(*box)
            latencies.append(studio.page.evaluate("window.latency"))
        studio.close()
    first_ms = latencies[0]
    print(f"{directory.name} images: start {startup_seconds:.1f} s, page {load_ms:.0f} ms, first box {first_ms:.0f} ms")
    for phase, samples in ("during the prefetch", latencies[1:4]), ("after the prefetch", latencies[4:]):
        median_ms = statistics.median(samples)
        print(f"  a further box {phase}: {median_ms:.0f} ms, {median_ms / first_ms:.2f} of the first")


def take_screenshot(browser, directory, model, path):
    with start_studio_process(directory, "--model", model, "--port", 0, "--work", f"{directory}-work") as url:
        studio = StudioPage(browser, url)
        studio.add_class("coin")
        studio.drag_mouse(*COIN_BOXES[0])
        studio.page.mouse.move(0, 0)
        studio.page.screenshot(path=path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="lite")
    parser.add_argument("--screenshot", help="write the README's screenshot to this file instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, launch_chromium() as browser:
        if options.screenshot:
            take_screenshot(browser, write_images(Path(root, "coins"), 4), options.model, options.screenshot)
        else:
            for image_count in 50, 5000:
                measure_latency(browser, write_images(Path(root, str(image_count)), image_count), options.model)
