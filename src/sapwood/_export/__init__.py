"""Weights out, in the forms that other software reads."""
