"""The programs that `benchmarks.steps` times, each in a process of its own."""
