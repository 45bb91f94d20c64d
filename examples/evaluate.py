"""Measure a model on a labelled dataset: python examples/evaluate.py DATASET [MODEL]"""

import sys

import petdino_core


def main(dataset: str, model: str = "lite") -> None:
    detector = petdino_core.load(model, precision="fp32")
    for protocol in ("visual-i", "visual-g"):
        metrics = petdino_core.evaluate(detector, dataset, protocol).metrics
        print(f"{protocol}: AP {metrics['AP']:.1f} on {metrics['images']} images")


if __name__ == "__main__":
    main(*sys.argv[1:])
