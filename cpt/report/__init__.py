"""What a run shows its user."""

RESULTS_FORMAT = 1
