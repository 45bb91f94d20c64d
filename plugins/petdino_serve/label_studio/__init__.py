"""Label Studio's protocol for machine-learning back ends."""
