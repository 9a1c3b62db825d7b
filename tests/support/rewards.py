"""Rewards and a tool for tiny models, in a file so that other processes can load them."""


def even(completion_ids, **_):
    """The share of a reply's tokens that have an even id."""
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


def fell(tree: str) -> str:
    """Fells a tree.

    Args:
        tree: Which.
    """
    return {"oak": "old", "ash": "tall"}[tree]
