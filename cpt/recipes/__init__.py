"""The checkout's `configs/` and `callbacks/`, which the wheel ships here."""
