"""What a run shows its user."""

RESULTS_FORMAT = 1
PASSAGES = "passages.json"  # apart from the results, so that those hold none of the user's text
