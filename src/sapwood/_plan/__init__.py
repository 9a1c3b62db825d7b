"""Hardware facts, the FLOP and memory models, and every `auto` choice."""
