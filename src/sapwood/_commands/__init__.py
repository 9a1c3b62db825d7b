"""One function per command. Each takes a checked config and may import heavy libraries."""
