# Saves and stops after eight hours. The same command continues the run.
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.Timer
      init_args: {duration: "00:08:00:00", verbose: false}
