"""Save a .pth file, or any other PET-DINO checkpoint, as a model directory.

Usage: python convert_checkpoint.py SOURCE OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from petdino_core.checkpoints import locate, read_checkpoint

checkpoint = read_checkpoint(locate(sys.argv[1]))
output_directory = Path(sys.argv[2])
output_directory.mkdir(parents=True)
checkpoint.save(output_directory)
print(f"Saved checkpoint {checkpoint.fingerprint} to {output_directory}")
