# Learns as much as it can while no protected loss rises by more than this, in nats a token.
replay:
  strategy: auto
  budget: 0.05
