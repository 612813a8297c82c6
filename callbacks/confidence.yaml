# Goldilocks, with speed measured by the probability of the right token.
replay:
  strategy: confidence
  options: {quick: 0.12, slow: 0.36}
