# Drops the extremes of confidence speed, and then those of sensitivity.
replay:
  strategy: hybrid
  options: {quick: 0.1, slow: 0.1, least: 0.1, most: 0.1}
