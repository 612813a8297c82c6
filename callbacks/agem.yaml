# Trains on the current domain alone, and uses the replayed rows only as a constraint.
model:
  combiner: agem
