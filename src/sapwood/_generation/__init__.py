"""Replies from a model, and the tool calls in them."""
