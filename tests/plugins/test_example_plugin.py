"""The plugin in examples/, built and installed by pip into a temporary directory, beside a broken plugin."""

import json
import subprocess
import sys
from pathlib import Path

import layouts
import pytest
from fake_detector import write_image
from layouts import SPLITS, write_file

from petdino_core import plugins

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/csv-plugin"
BROKEN_ENTRY_POINTS = """
[petdino.commands]
broken = no_such_module:app
[petdino.datasets]
broken = no_such_module:Adapter
"""


@pytest.fixture(scope="module", autouse=True)
def install_plugins(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", target, EXAMPLE_DIRECTORY], check=True
    )
    write_file(target / "brokenplugin-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: brokenplugin\nVersion: 1\n")
    write_file(target / "brokenplugin-1.dist-info/entry_points.txt", BROKEN_ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        plugins._get_entry_points.cache_clear()
        yield
    plugins._get_entry_points.cache_clear()


@pytest.fixture
def csv_path(tmp_path):
    rows = ["image,label,x1,y1,x2,y2"]
    for stem, shapes in SPLITS["train"].items():
        write_image(tmp_path / f"set/{stem}.png", shapes)
        rows += [f"{stem}.png,{name},{','.join(map(str, box))}" for name, box in shapes]
    return write_file(tmp_path / "set/boxes.csv", "\n".join(rows))


def test_plugin_command_reads_plugin_layout(petdino, csv_path):
    assert "box-sizes" in petdino("--help").stdout
    assert petdino("box-sizes", csv_path.parent).stdout == "red: 35 x 35\nblue: 40 x 30\nlime: 40 x 60\n"


def test_plugin_layout_works_in_eval(petdino, csv_path, tiny_model, tmp_path):
    petdino("eval", csv_path.parent, "--protocol", "visual-i", "--model", tiny_model, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["per_class"]["red"]["boxes"] == 2


def test_plugin_parse_error_names_file_and_line(petdino, csv_path):
    write_file(csv_path, csv_path.read_text().replace("110", "wide"))
    assert f"{csv_path}, line 3: could not convert" in petdino("datasets", csv_path.parent, status=1).stderr


def test_broken_plugin_fails_only_calls_that_load_it(petdino, tmp_path):
    assert "voc layout" in petdino("datasets", layouts.write_voc(tmp_path)).stdout
    assert "brokenplugin" in petdino("datasets").stdout
    for arguments in (["broken"], ["datasets", f"broken:{tmp_path}"]):
        assert "of the package brokenplugin cannot be loaded" in petdino(*arguments, status=1).stderr
