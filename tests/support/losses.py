"""Losses as a user would write them."""


def cross_entropy(log_probs):
    return -log_probs.sum(), len(log_probs)


def weighted(log_probs, weight):
    """Not a sum over tokens, so it needs the whole example, in order."""
    return weight * (log_probs.mean().square() - log_probs[-1]), weight
