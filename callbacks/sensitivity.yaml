# Drops the rows to which the model is least and most sensitive.
replay:
  strategy: sensitivity
  options: {least: 0.1, most: 0.1}
