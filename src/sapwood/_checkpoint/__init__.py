"""Saving, finding and loading a run's state."""
