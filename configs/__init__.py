"""Whole recipes. `--config NAME` finds them."""
