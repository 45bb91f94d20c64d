"""Device-specific substitutes for the modules of `petdino_core.model`. Results differ only by rounding."""

lazy from petdino_core.backends.onednn import apply_linear as apply_linear
lazy from petdino_core.backends.substitution import optimize_network as optimize_network
