"""The PET-DINO network as functional PyTorch: tensors in, tensors out, one definition for training and inference.

It starts no threads, keeps no state between calls, tests no device and never writes to its inputs, so it can be
compiled and exported whole. `petdino_core.backends` substitutes faster modules for a given device.

Shapes are batch-first: B images, N image tokens, Q queries, P prompts, T text tokens, D the width, H heads, E a head's
width and L levels. Boxes are cx, cy, w, h, normalized to their own image, and a `padding_mask` is true on padding.
"""

lazy from petdino_core.model.config import BertConfig as BertConfig
lazy from petdino_core.model.config import NetworkConfig as NetworkConfig
lazy from petdino_core.model.config import SwinConfig as SwinConfig
lazy from petdino_core.model.config import compute_resized_size as compute_resized_size
lazy from petdino_core.model.deformable import DeformableAttention as DeformableAttention
lazy from petdino_core.model.deformable import TableLayout as TableLayout
lazy from petdino_core.model.grid import Grid as Grid
lazy from petdino_core.model.grid import make_grid as make_grid
lazy from petdino_core.model.heads import PromptEmbeddings as PromptEmbeddings
lazy from petdino_core.model.heads import compute_similarity as compute_similarity
lazy from petdino_core.model.layers import Activation as Activation
lazy from petdino_core.model.layers import DotProductAttention as DotProductAttention
lazy from petdino_core.model.neck import Neck as Neck
lazy from petdino_core.model.network import Network as Network
lazy from petdino_core.model.swin import SwinBlock as SwinBlock
lazy from petdino_core.model.swin import SwinStage as SwinStage
lazy from petdino_core.model.swin import label_window_regions as label_window_regions
lazy from petdino_core.model.swin import merge_windows as merge_windows
lazy from petdino_core.model.swin import pad_maps as pad_maps
lazy from petdino_core.model.swin import partition_windows as partition_windows
lazy from petdino_core.model.swin import split_patches as split_patches
lazy from petdino_core.model.text import Captions as Captions
lazy from petdino_core.model.visual_prompts import ExampleBoxes as ExampleBoxes
