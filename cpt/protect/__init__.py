"""What `auto` adds to replay: base rows, stored predictions, the shield, and steering by measured loss."""
