# Follows how fast the first domain's rows are learned and forgotten.
trainer:
  callbacks+:
    - class_path: cpt.RowScores
      init_args: {rows: 256, looks: 6}
