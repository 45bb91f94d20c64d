"""An example petdino plugin."""
