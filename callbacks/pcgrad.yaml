# Removes the conflict between the current domain's gradient and each replayed one's.
model:
  combiner: pcgrad
  max_tasks: 4
