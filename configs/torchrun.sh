#!/bin/sh
# Run this on every machine, with the same values. The run's folder and the text must be on shared storage.
#   NODES=2 DEVICES=8 FIRST_NODE=node0 sh torchrun.sh --config run.yaml
exec torchrun --nnodes "$NODES" --nproc-per-node "$DEVICES" \
    --rdzv-backend c10d --rdzv-endpoint "$FIRST_NODE:${PORT:-29400}" --rdzv-id cpt \
    -m cpt fit --trainer.num_nodes "$NODES" --trainer.devices "$DEVICES" "$@"
