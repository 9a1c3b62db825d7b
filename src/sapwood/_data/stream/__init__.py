"""Trains on a corpus as it is read, without a copy of it."""
