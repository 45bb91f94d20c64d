"""Chooses the images that are most worth labelling next."""

lazy from petdino_select.descriptors import DescriptorProcessor as DescriptorProcessor
lazy from petdino_select.descriptors import ImageRegions as ImageRegions
lazy from petdino_select.descriptors import choose_regions as choose_regions
lazy from petdino_select.descriptors import find_classes as find_classes
lazy from petdino_select.ordering import order_images as order_images
lazy from petdino_select.selection import Selection as Selection
lazy from petdino_select.selection import select_images as select_images
