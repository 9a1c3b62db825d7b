"""Hardware facts, the memory and time models, and every `auto` choice."""
