"""Settings to stack on a recipe. `--config NAME` finds them."""
