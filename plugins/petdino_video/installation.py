"""The check for the plugin's optional dependencies, which imports none of them."""

from importlib.util import find_spec

from petdino_core.errors import PetDinoError


def check_installation() -> None:
    if not (find_spec("av") and find_spec("trackers")):
        raise PetDinoError('Videos need the video extra; in petdino\'s checkout, run: pip install ".[video]"')
