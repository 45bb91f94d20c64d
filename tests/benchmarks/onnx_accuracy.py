"""AP of a model and of its export: python tests/benchmarks/onnx_accuracy.py MODEL EXPORT DATASET [IMAGE_COUNT]"""

import sys

import petdino_core

SHOT_COUNT = 8


def main(model, export_directory, dataset_path, image_count=30):
    source = petdino_core.load(model, "cpu", "fp32")
    exported = petdino_core.load(export_directory, "cpu")
    bank = source.extract_prompts(petdino_core.open_dataset(dataset_path, "train"), SHOT_COUNT, adapt=False, tile=0)
    dataset = petdino_core.open_dataset(dataset_path, "val").subset(range(int(image_count)))
    for protocol, options in ("visual-g", {"bank": bank}), ("visual-i", {}):
        for runtime_name, detector in ("torch", source), ("OpenVINO", exported):
            metrics = petdino_core.evaluate(detector, dataset, protocol, **options).metrics
            print(f"{protocol}, {runtime_name}: AP {metrics['AP']:.3f} on {metrics['images']} images")


if __name__ == "__main__":
    main(*sys.argv[1:])
