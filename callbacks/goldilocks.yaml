# Keeps rows learned at a middling speed, by accuracy. For a buffer near 40% of the data, try 0.44 and 0.12.
replay:
  strategy: goldilocks
  options: {quick: 0.12, slow: 0.36}
