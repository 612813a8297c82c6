# Saves and stops after eight hours. The same command continues the run.
trainer:
  max_time: "00:08:00:00"
