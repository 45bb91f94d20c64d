"""Label a directory from a few annotated images: python label_folder.py LABELLED PHOTOS OUT [MODEL]

For the next round, give OUT as LABELLED.
"""

import sys

import petdino_core

dataset_path, image_directory, output_directory, model = [*sys.argv[1:], "lite"][:4]
detector = petdino_core.load(model)

bank = detector.extract_prompts(petdino_core.open_dataset(dataset_path))
if bank.estimate:
    print(f"Expect precision {bank.estimate.precision} and recall {bank.estimate.recall}.")

summary = petdino_core.detect_folder(
    detector, image_directory, bank, output_directory, formats=["coco"], keep_labels=[dataset_path], restart=True
)
print(dict(summary.counts))
