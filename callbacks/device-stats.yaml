# Logs a GPU's memory statistics at each step. On a CPU it logs nothing.
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.DeviceStatsMonitor
      init_args: {cpu_stats: false}
