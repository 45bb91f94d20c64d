"""The studio's page, in headless Chromium."""

import csv
import itertools
import json
import re
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
import uvicorn
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, SHAPES, FakeDetector, write_image
from fake_segmenter import FakeSegmenter
from PIL import Image
from playwright.sync_api import expect
from skimage import data
from studio_page import CHROMIUM_PATH, StudioPage, launch_chromium, start_studio_process

from petdino_cli.listener import create_listener
from petdino_core import Bank, detect_folder
from petdino_core.labelling import LabelStore, accept_labels, find_images, read_run
from petdino_select import select_images
from petdino_studio.listener import format_url, load_token
from petdino_studio.project import open_project
from petdino_studio.server import create_app
from petdino_studio.session import Session

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs Chromium on the PATH")

COIN = (129, 28, 181, 75)
SMALL_COIN = (80, 38, 121, 74)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@contextmanager
def run_server(root, port=0, image_directory_name="photos", segmenter=None):
    """Yield the page's URL."""
    with create_listener(port) as listener, open_project(root / "work") as project:
        session = Session(FakeDetector(), find_images(root / image_directory_name), project, segmenter=segmenter)
        token = load_token(project.directory)
        server = uvicorn.Server(uvicorn.Config(create_app(session, token), log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield format_url(listener, token)
        finally:
            server.should_exit = True
            thread.join()
            session.close()


@pytest.fixture
def image_directory(tmp_path):
    write_image(tmp_path / "photos/a.png")
    write_image(tmp_path / "photos/b <img src=x>.jpg", SHAPES[1:], is_rotated=True)
    (tmp_path / "photos/c.jpg").touch()
    return tmp_path / "photos"


@pytest.fixture
def studio(browser, image_directory):
    with run_server(image_directory.parent) as url, closing(StudioPage(browser, url)) as studio:
        yield studio


@contextmanager
def delay_detections(studio):
    """Hold the page's detection requests until the block ends."""
    routes = []
    studio.page.route("**/detections?*", lambda route: routes.append(route))
    yield
    while not routes:
        studio.page.wait_for_timeout(10)
    studio.page.route("**/detections?*", lambda route: route.continue_())
    for route in routes:
        route.continue_()
    studio.wait_until_idle()


def get_class_colors(studio):
    script = "rows => rows.map(row => row.style.getPropertyValue('--color'))"
    return studio.page.eval_on_selector_all("#classes li", script)


def are_boxes_close(boxes, expected, tolerance=1):
    return len(boxes) == len(expected) and np.allclose(boxes, sorted(expected), atol=tolerance)


def test_one_example_detects_coins_and_saved_bank_reproduces_boxes(browser, petdino, tmp_path):
    (tmp_path / "photos").mkdir()
    rotated = Image.fromarray(data.coins()).transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6
    rotated.save(tmp_path / "photos/coins.jpg", exif=rotated.getexif(), quality=95)
    bank_path = tmp_path / "coins.safetensors"

    options = ["--model", "lite", "--port", 0, "--work", tmp_path / "work", "--out", tmp_path / "out"]
    with start_studio_process(tmp_path / "photos", *options) as url:
        assert re.fullmatch(r"http://127.0.0.1:\d+/\?token=[0-9a-f]{48}", url)
        studio = StudioPage(browser, url)
        studio.drag_mouse(*COIN)
        assert 22 <= studio.get_count() <= 26
        centres = np.reshape(studio.get_boxes("detection"), (-1, 2, 2)).mean(1).round().astype(int)
        assert np.mean(data.coins()[centres[:, 1], centres[:, 0]] > 100) > 0.85
        count = studio.get_count()
        studio.select_box(*SMALL_COIN)
        studio.press_keys("n")
        displayed_boxes = studio.get_boxes("detection")
        assert 1 < studio.get_count() < count

        studio.reload_page()
        assert (studio.get_boxes("detection"), len(studio.get_boxes("not"))) == (displayed_boxes, 1)
        assert "petdino detect" in studio.submit_dialog("save", bank_path)
        studio.close()

    line = json.loads(petdino("detect", tmp_path / "photos", "--bank", bank_path, "--out", "-").stdout)
    assert are_boxes_close(displayed_boxes, [record["box"] for record in line["detections"]], tolerance=0.1)
    with open_project(tmp_path / "work") as project:
        (annotations,) = project.state.annotations.values()
        assert [mark.kind for mark in annotations.marks] == ["example", "not"]
    (image,) = LabelStore(tmp_path / "out").load().values()
    assert (len(image.annotations.boxes), len(image.annotations.removed)) == (1, 1)


def test_corrections_are_undoable_and_exported(studio, tmp_path):
    studio.add_class("red")
    studio.add_class("blue")
    assert are_boxes_close(studio.get_boxes("detection"), [BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX])

    studio.select_box(*BRIGHT_RED_BOX)
    studio.drag_mouse(25, 30, 25, 80)
    studio.drag_mouse(40, 100, 50, 110)
    studio.press_keys("Escape")
    studio.select_box(*DARK_RED_BOX)
    studio.press_keys("Delete")
    assert are_boxes_close(studio.get_boxes("accepted"), [(10, 60, 50, 110)])
    assert are_boxes_close(studio.get_boxes("detection"), [BLUE_BOX])
    studio.press_keys(*["Control+z"] * 3)
    assert are_boxes_close(studio.get_boxes("detection"), [BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX])
    studio.press_keys(*["Control+Shift+z"] * 3)

    studio.press_keys("ArrowRight")
    assert are_boxes_close(studio.get_boxes("detection"), [DARK_RED_BOX, BLUE_BOX])
    studio.select_box(*BLUE_BOX)
    studio.press_keys("1", "Enter")
    assert are_boxes_close(studio.get_boxes("accepted"), [DARK_RED_BOX, BLUE_BOX])

    assert "Skipped c.jpg" in studio.submit_dialog("run", tmp_path / "out")
    annotations = json.loads((tmp_path / "out/coco.json").read_text())["annotations"]
    assert [(record["image_id"], record["category_id"], *np.round(record["bbox"])) for record in annotations] == [
        (1, 1, 10, 60, 40, 50),
        (1, 2, 110, 70, 40, 30),
        (2, 1, 110, 70, 40, 30),
        (2, 1, 60, 20, 30, 40),
    ]


def test_threshold_is_applied_in_page_and_saved_in_bank(studio, tmp_path):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    assert studio.get_count() == 2
    requests = []
    studio.page.on("request", lambda request: requests.append(request.url))
    studio.page.focus("#classes .threshold")
    studio.press_keys(*["PageUp"] * 2)
    assert studio.get_count() == 1
    studio.replace_text("#classes .name", "jar")
    assert not any("detections" in url for url in requests)
    studio.press_keys("Enter")

    studio.submit_dialog("save", tmp_path / "bank.safetensors")
    assert Bank.load(tmp_path / "bank.safetensors").thresholds == {"jar": 0.7}
    assert "exists" in studio.submit_dialog("save", tmp_path / "bank.safetensors")


def test_box_coordinates_are_correct_after_zoom_and_pan(studio):
    before = studio.get_screen_point(*DARK_RED_BOX[:2])
    studio.press_keys("+")
    studio.page.keyboard.down("Space")
    studio.drag_mouse(80, 60, 70, 70)
    studio.page.keyboard.up("Space")
    assert not are_boxes_close([studio.get_screen_point(*DARK_RED_BOX[:2])], [before], tolerance=20)
    studio.drag_mouse(*DARK_RED_BOX)
    assert are_boxes_close(studio.get_boxes("example"), [DARK_RED_BOX])


def test_open_loads_bank_and_dataset(studio, image_directory, tmp_path):
    prompts = FakeDetector().prepare(boxes={"lid": BLUE_BOX}, example=image_directory / "a.png")
    prompts.bank.save(tmp_path / "lid.safetensors")
    assert "no such bank" in studio.submit_dialog("open", tmp_path / "none.safetensors")
    studio.submit_dialog("open", tmp_path / "lid.safetensors")
    assert are_boxes_close(studio.get_boxes("detection"), [BLUE_BOX])
    studio.press_keys("Control+z")
    assert not studio.get_boxes("detection")

    detect_folder(FakeDetector(), image_directory / "a.png", ["red", "blue"], tmp_path / "labelled", formats=["yolo"])
    assert "nobody has reviewed" in studio.submit_dialog("open", tmp_path / "labelled/yolo")
    accept_labels(tmp_path / "labelled/yolo")
    assert "shown on 1 of" in studio.submit_dialog("open", tmp_path / "labelled/yolo")
    assert are_boxes_close(studio.get_boxes("accepted"), [BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX])
    studio.press_keys("ArrowRight")
    assert any(are_boxes_close([box], [BLUE_BOX]) for box in studio.get_boxes("detection"))


def test_names_are_escaped_and_unreadable_image_shows_error(studio):
    studio.add_class("<b>red</b>")
    studio.press_keys("ArrowRight")
    studio.select_box(*DARK_RED_BOX)
    assert studio.page.inner_text("#box-caption") == "<b>red</b> 0.60"
    assert studio.page.inner_text("#image-name") == "b <img src=x>.jpg"
    studio.press_keys("ArrowRight")
    assert "empty, damaged or not an image" in studio.page.inner_text("#status-message")


def test_box_drawn_offline_is_saved_after_server_restart(browser, image_directory):
    with run_server(image_directory.parent) as url:
        studio = StudioPage(browser, url)
        studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.drag_mouse(*DARK_RED_BOX, wait=False)
    studio.page.wait_for_selector("#save-status.failed")
    with run_server(image_directory.parent, urlsplit(url).port):
        studio.wait_until_idle()
        studio.reload_page()
        assert are_boxes_close(studio.get_boxes("example"), [BRIGHT_RED_BOX, DARK_RED_BOX])
        studio.close()


def test_large_directory_loads_only_visible_thumbnails(browser, image_directory):
    for index in range(5000):
        (image_directory / f"z{index}.png").hardlink_to(image_directory / "a.png")
    with run_server(image_directory.parent) as url:
        page = StudioPage(browser, url).page
        assert page.inner_text("#position") == "1 / 5,003"
        assert page.locator("#thumbnails img").count() < 10
        page.close()


def test_page_without_token_shows_error_and_no_images(studio):
    studio.page.goto(studio.page.url.partition("?")[0])
    expect(studio.page.locator("#status-message")).to_contain_text("token is missing or incorrect")
    assert studio.page.locator("#thumbnails img").count() == 0


def test_class_is_renamed_with_keyboard(studio):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.replace_text("#classes .name", "jar")
    studio.press_keys("Tab")
    expect(studio.page.locator("#classes .remove")).to_be_focused()
    studio.reload_page()
    assert studio.get_class_names() == ["jar"]


def test_consecutive_class_names_do_not_trigger_shortcuts(studio):
    studio.press_keys("c")
    studio.page.keyboard.type("red\nhen 1\n\n")
    studio.wait_until_idle()
    assert studio.get_class_names() == ["red", "hen 1"]
    assert studio.page.inner_text("#done") == "Accept all"


@pytest.mark.parametrize("device", ["keyboard", "mouse"])
def test_accept_all_during_detection_applies_before_navigation(studio, device):
    with delay_detections(studio):
        studio.drag_mouse(*BRIGHT_RED_BOX, wait=False)
        if device == "keyboard":
            studio.page.keyboard.press("Enter")
        else:
            studio.page.click("#done")
        studio.page.keyboard.press("ArrowRight")
    assert studio.page.inner_text("#position") == "2 / 3"
    assert studio.page.inner_text("#done") == "Accept all"
    studio.press_keys("ArrowLeft")
    assert studio.page.inner_text("#done") == "✓ Done"
    assert are_boxes_close(studio.get_boxes("accepted"), [DARK_RED_BOX])


def test_selection_survives_new_detections(studio):
    studio.add_class("red")
    with delay_detections(studio):
        studio.drag_mouse(*BRIGHT_RED_BOX, wait=False)
        studio.select_box(*DARK_RED_BOX)
    assert are_boxes_close(studio.get_boxes("selected"), [DARK_RED_BOX])
    studio.press_keys("a")
    assert are_boxes_close(studio.get_boxes("accepted"), [DARK_RED_BOX])


def test_page_retries_at_constant_rate_and_loads_image_after_restart(browser, image_directory):
    with run_server(image_directory.parent) as url:
        studio = StudioPage(browser, url)
    for box in BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX:
        studio.drag_mouse(*box, wait=False)
    studio.page.keyboard.press("ArrowRight")
    studio.page.wait_for_selector("#save-status.failed")
    studio.page.wait_for_timeout(500)
    requests = []
    studio.page.on("request", lambda request: requests.append(request.url))
    start_time = time.monotonic()
    studio.page.wait_for_timeout(3000)
    assert len(requests) <= 2 + time.monotonic() - start_time

    with run_server(image_directory.parent, urlsplit(url).port), closing(studio):
        studio.page.wait_for_selector("#status-message", state="hidden")
        expect(studio.page.locator("#image")).to_be_visible()
        assert studio.page.inner_text("#position") == "2 / 3"
        assert studio.page.inner_text("#save-status") == "Saved"


def test_page_loaded_on_unreadable_image_can_fit_save_and_run(studio):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.press_keys("ArrowRight", "ArrowRight")
    studio.reload_page()
    assert "c.jpg" in studio.page.inner_text("#status-message")
    for selector in "#fit", "#show-save", "#show-run":
        assert studio.page.is_enabled(selector)


def test_swatch_click_and_accept_key_leave_selected_example_unchanged(studio):
    studio.add_class("blue")
    studio.add_class("red")
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.select_box(*BRIGHT_RED_BOX)
    studio.page.locator(".swatch").first.click()
    studio.press_keys("a")
    assert studio.page.locator("#classes li").first.get_attribute("aria-current") == "true"
    assert studio.page.locator("#classes .source").all_inner_texts() == ["by name", "1 example"]


def test_drag_inside_selected_whole_image_box_draws_new_box(studio):
    whole_image = 0, 0, 160, 120
    studio.drag_mouse(-1, -1, 161, 121)
    studio.select_box(0, 100, 20, 120)
    assert are_boxes_close(studio.get_boxes("selected"), [whole_image])
    studio.drag_mouse(*BRIGHT_RED_BOX)
    assert are_boxes_close(studio.get_boxes("example"), [whole_image, BRIGHT_RED_BOX])


def test_hidden_boxes_are_indicated(studio):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.press_keys("h")
    assert not studio.page.is_visible("#boxes .example")
    assert "Boxes are hidden" in studio.page.inner_text("#status-message")
    studio.press_keys("h")
    assert studio.page.is_visible("#boxes .example")
    assert not studio.page.is_visible("#status-message")


def test_truncated_names_have_tooltips(studio):
    name = "red jar with a very long descriptive name"
    studio.add_class(name)
    studio.select_box(*DARK_RED_BOX)
    assert studio.page.get_attribute("#classes .name", "title") == name
    assert studio.page.get_attribute("#box-caption", "title") == f"{name} 0.60"
    assert studio.page.get_attribute("#image-name", "title") == "a.png"


def test_class_colors_are_stable_after_removal_and_reload(studio):
    for name in "red", "green", "blue":
        studio.add_class(name)
    colors = get_class_colors(studio)
    studio.page.locator("#classes .remove").first.click()
    studio.add_class("yellow")
    studio.reload_page()
    assert get_class_colors(studio)[:2] == colors[1:]
    studio.page.click("#removed-classes button")
    assert get_class_colors(studio)[:3] == colors
    assert len(set(get_class_colors(studio))) == 4


def test_images_are_in_natural_order(browser, tmp_path):
    expected = ["plot_1.png", "plot_2.png", "plot_10.png"]
    for name in expected:
        write_image(tmp_path / "photos" / name)
    with run_server(tmp_path) as url, closing(StudioPage(browser, url)) as studio:
        assert studio.page.locator("#thumbnails small").all_inner_texts() == expected
        studio.press_keys("ArrowRight")
        assert studio.page.inner_text("#image-name") == "plot_2.png"


def test_controls_do_not_overlap_in_narrow_window(studio):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    for width in 400, 600, 900:
        studio.page.set_viewport_size({"width": width, "height": 800})
        bounds = studio.page.eval_on_selector_all(
            ":is(header, footer, aside) :is(button, input, output):visible, #position",
            "elements => elements.map(element => element.getBoundingClientRect().toJSON())",
        )
        assert len(bounds) > 15
        assert all(0 <= box["left"] < box["right"] <= width for box in bounds)
        for a, b in itertools.combinations(bounds, 2):
            overlap_width = min(a["right"], b["right"]) - max(a["left"], b["left"])
            overlap_height = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert min(overlap_width, overlap_height) <= 0


def write_labelled_set(image_directory, boxes):
    """Return the path of a COCO file that labels a.png with `boxes` of the class "red"."""
    annotations = [
        {"id": index, "image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, (x1, y1, x2, y2) in enumerate(boxes, 1)
    ]
    images = [{"id": 1, "file_name": "a.png", "width": 160, "height": 120}]
    directory = image_directory.with_name("labelled")
    write_image(directory / "a.png")
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "red"}]}
    (directory / "labels.json").write_text(json.dumps(coco))
    return directory / "labels.json"


def test_open_merges_labels_with_drawn_box_and_keeps_threshold(studio, image_directory):
    studio.add_class("red")
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.press_keys("]")
    studio.submit_dialog("open", write_labelled_set(image_directory, [BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX]))
    assert are_boxes_close(studio.get_boxes("example"), [BRIGHT_RED_BOX])
    assert are_boxes_close(studio.get_boxes("accepted"), [DARK_RED_BOX, BLUE_BOX])
    assert studio.page.inner_text("#classes .value") == "0.52"
    studio.press_keys("Control+z")
    assert (len(studio.get_boxes("example")), studio.get_boxes("accepted")) == (1, [])


def test_two_tabs_merge_edits_and_each_undoes_only_its_own(studio, browser, tmp_path):
    with closing(StudioPage(browser, studio.page.url)) as older:
        older.page.route("**/operations?*", lambda route: route.abort())
        studio.drag_mouse(*BRIGHT_RED_BOX)
        older.drag_mouse(*DARK_RED_BOX, wait=False)
        older.page.unroute_all()
        for tab in older, studio:
            expect(tab.page.locator("#boxes .example")).to_have_count(2)
            tab.wait_until_idle()
            assert tab.get_class_names() == ["object"]

        older.press_keys("Control+z")
        expect(studio.page.locator("#boxes .example")).to_have_count(1)
        assert are_boxes_close(studio.get_boxes("example"), [BRIGHT_RED_BOX])
        studio.draw_negative(*DARK_RED_BOX)
        older.submit_dialog("run", tmp_path / "out")
        assert are_boxes_close(older.get_boxes("not"), [DARK_RED_BOX])
        annotations = json.loads((tmp_path / "out/coco.json").read_text())["annotations"]
        assert sum(record["image_id"] == 1 for record in annotations) == older.get_count() == 1


def test_open_tab_saves_nothing_to_studio_on_another_directory(browser, image_directory, tmp_path):
    """The two studios share their work directory, and so their token, and have an image of the same name."""
    write_image(tmp_path / "other/a.png", SHAPES[2:])
    with run_server(tmp_path) as url:
        studio = StudioPage(browser, url)
    with run_server(tmp_path, urlsplit(url).port, "other"):
        studio.drag_mouse(*BRIGHT_RED_BOX, wait=False)
        expect(studio.page.locator("#status-message")).to_contain_text("Another studio is at this address")
        expect(studio.page.locator("#save-status")).to_have_text("Not saved")
    assert not (tmp_path / "work/work.json").exists()
    with run_server(tmp_path, urlsplit(url).port), closing(studio):
        studio.wait_until_idle()
        studio.reload_page()
        assert are_boxes_close(studio.get_boxes("example"), [BRIGHT_RED_BOX])


def test_double_click_removes_one_class_which_is_restored_after_reload(studio):
    studio.add_class("red")
    studio.add_class("blue")
    studio.press_keys("Enter")
    bounds = studio.page.locator("#classes .remove").first.bounding_box()
    studio.page.mouse.dblclick(bounds["x"] + 5, bounds["y"] + 5)
    studio.wait_until_idle()
    studio.reload_page()
    assert (studio.get_class_names(), studio.get_count()) == (["blue"], 1)
    studio.page.click("#removed-classes button")
    studio.wait_until_idle()
    assert studio.get_class_names() == ["red", "blue"]
    assert are_boxes_close(studio.get_boxes("accepted"), [BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX])


def test_drawn_box_replaces_accepted_box_and_all_counts_agree(studio, tmp_path):
    studio.add_class("red")
    studio.press_keys("Enter")
    studio.drag_mouse(11, 11, 41, 49)
    assert studio.get_count() == 2
    studio.draw_negative(61, 21, 89, 61)
    assert (studio.get_count(), studio.get_boxes("accepted")) == (1, [])
    studio.press_keys("ArrowRight")
    for box in (5, 70, 30, 100), (40, 70, 70, 100):
        studio.drag_mouse(*box)
    studio.press_keys("Enter")
    expected = 1 + studio.get_count()

    assert studio.submit_dialog("run", tmp_path / "out").split()[-3:] == ["red", str(expected), "Close"]
    assert len(json.loads((tmp_path / "out/coco.json").read_text())["annotations"]) == expected
    rows = csv.DictReader((tmp_path / "out/counts.csv").read_text().splitlines())
    assert sum(int(row["red"] or 0) for row in rows) == expected


def test_renaming_class_keeps_fit(studio):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.press_keys("Enter", "ArrowRight", "Enter")
    studio.page.click("#fit")
    studio.close_dialog()
    expected = studio.page.inner_text("#prompts"), studio.page.inner_text("#classes .value")
    assert "from 2 images" in expected[0]
    studio.replace_text("#classes .name", "jar")
    studio.press_keys("Enter")
    studio.reload_page()
    assert studio.get_class_names() == ["jar"]
    assert (studio.page.inner_text("#prompts"), studio.page.inner_text("#classes .value")) == expected


def test_examples_on_deleted_image_are_not_counted_and_can_be_deleted(studio, image_directory, tmp_path):
    studio.drag_mouse(*BRIGHT_RED_BOX)
    studio.press_keys("ArrowRight")
    studio.drag_mouse(*DARK_RED_BOX)
    (image_directory / "a.png").unlink()
    studio.reload_page()
    assert studio.page.inner_text("#classes .source") == "1 example"
    assert studio.page.inner_text("#missing-count") == "1 mark on missing images"
    studio.page.click("#delete-missing")
    studio.wait_until_idle()
    assert not studio.page.is_visible("#missing-panel")
    assert len(json.loads((tmp_path / "work/work.json").read_text())["sheets"]) == 1


def test_labels_kept_by_command_line_appear_and_keep_later_corrections(studio, image_directory, tmp_path):
    def keep_labels():
        detect_folder(FakeDetector(), image_directory, ["red"], tmp_path / "out", keep_labels=[labels_path])

    labels_path = write_labelled_set(image_directory, [BRIGHT_RED_BOX, BLUE_BOX])
    studio.add_class("red")
    studio.submit_dialog("run", tmp_path / "out")
    keep_labels()
    expect(studio.page.locator("#done")).to_have_text("✓ Done")
    assert are_boxes_close(studio.get_boxes("accepted"), [BRIGHT_RED_BOX, BLUE_BOX])
    studio.select_box(*BLUE_BOX)
    studio.press_keys("Delete")
    keep_labels()
    assert "a.png,1," in (tmp_path / "out/counts.csv").read_text()


def test_images_are_ranked_as_select_ranks_them(browser, tmp_path):
    def get_names():
        return studio.page.locator("#thumbnails small").all_inner_texts()

    for index, shapes in enumerate([SHAPES[:1], SHAPES[:1], SHAPES[2:], [("#880000", DARK_RED_BOX)]]):
        write_image(tmp_path / f"photos/{index}.png", shapes, (160 + index, 120))
    with run_server(tmp_path) as url, closing(StudioPage(browser, url)) as studio:
        studio.drag_mouse(*BRIGHT_RED_BOX)
        studio.press_keys("Enter")
        studio.submit_dialog("run", tmp_path / "out")
        expected = [*select_images(FakeDetector(), read_run(tmp_path / "out")).names, "0.png"]
        assert expected[0] == "3.png"
        studio.page.click("#order-by-value")
        expect(studio.page.locator("#image-name")).to_have_text("3.png")
        studio.reload_page()
        assert get_names() == expected
        studio.press_keys("ArrowRight")
        assert studio.page.inner_text("#image-name") == expected[1]
        studio.page.click("#order-by-name")
        assert get_names() == sorted(expected)
        assert studio.page.inner_text("#image-name") == expected[1]


def test_masks_follow_the_boxes_and_reach_the_run(browser, image_directory, tmp_path):
    segmenter = FakeSegmenter()
    with run_server(tmp_path, segmenter=segmenter) as url, closing(StudioPage(browser, url)) as studio:
        x1, y1, x2, y2 = BRIGHT_RED_BOX
        studio.drag_mouse(x1 - 5, y1 - 5, x2 + 5, y2 + 5)
        masks = studio.page.locator("#masks path")
        expect(masks).to_have_count(2, timeout=60_000)
        bounds = masks.evaluate_all("paths => paths.map(path => path.getBBox()).map(box => [box.x, box.y, box.width])")
        assert np.allclose(bounds, [(10, 10, 30), (60, 20, 30)], atol=1.1)
        studio.press_keys("h")
        expect(masks.first).to_be_hidden()
        studio.press_keys("h")
        assert segmenter.encoded_sizes == [(160, 120)]
        assert "areas.csv" in studio.submit_dialog("run", tmp_path / "out")
