"""Labelled images: adapters translate each layout into one index, which a `Dataset` reads."""

lazy from petdino_core.data.adapter import WHOLE as WHOLE
lazy from petdino_core.data.adapter import Adapter as Adapter
lazy from petdino_core.data.adapter import Box as Box
lazy from petdino_core.data.adapter import Category as Category
lazy from petdino_core.data.adapter import Dropped as Dropped
lazy from petdino_core.data.adapter import Picture as Picture
lazy from petdino_core.data.adapter import Record as Record
lazy from petdino_core.data.adapter import get_split_role as get_split_role
lazy from petdino_core.data.dataset import Annotations as Annotations
lazy from petdino_core.data.dataset import Dataset as Dataset
lazy from petdino_core.data.dataset import LabelledImage as LabelledImage
lazy from petdino_core.data.dataset import Sample as Sample
lazy from petdino_core.data.discovery import make_absolute as make_absolute
lazy from petdino_core.data.discovery import walk_directory as walk_directory
lazy from petdino_core.data.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES
lazy from petdino_core.data.images import OUTPUT_MARKER as OUTPUT_MARKER
lazy from petdino_core.data.images import ImageLike as ImageLike
lazy from petdino_core.data.images import UnreadableImageError as UnreadableImageError
lazy from petdino_core.data.images import is_image_name as is_image_name
lazy from petdino_core.data.images import read_header as read_header
lazy from petdino_core.data.images import read_image as read_image
lazy from petdino_core.data.opening import detect_adapter as detect_adapter
lazy from petdino_core.data.opening import open_dataset as open_dataset
lazy from petdino_core.data.pixels import crop_image as crop_image
lazy from petdino_core.data.sources import Sources as Sources
