"""Adapters for the paper's data sets and for the formats that labelling tools export."""
