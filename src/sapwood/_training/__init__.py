"""The loop, objectives, optimizer, checkpoints and meters."""
