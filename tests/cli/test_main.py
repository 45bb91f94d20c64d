"""Behaviour that all commands share."""

import pytest


@pytest.mark.parametrize(
    "command",
    [
        "extract-prompts data --out bank --add-to a --add-to b",
        "train finetune --data a --data b --out run --val a --val=b",
        "eval data --protocol visual-g --out scores --bank a --bank b",
        "agentdet build-kb data --out kb --split a --split b",
    ],
)
def test_repeated_input_option_is_rejected(petdino, command):
    option = next(word for word in reversed(command.replace("=", " ").split()) if word.startswith("--"))
    assert f"{option} is given more than once" in petdino(*command.split(), status=2).stderr
