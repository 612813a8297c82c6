# Leans toward slowly learned rows. An alpha of 0 is uniform.
replay:
  strategy: weighted
  options: {alpha: 1.0, keep: 0.5}
