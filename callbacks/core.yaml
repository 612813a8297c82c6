# Quotas by forgetting and rows by their features. A temperature near 0.02 lets a drop of a point count.
replay:
  strategy: core
  options: {attention: paper, temperature: 1.0, floor: 0.2, keep: 0.5}
