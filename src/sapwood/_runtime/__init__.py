"""The processes of a run: launching, watching and stopping them, and what they say to each other."""
