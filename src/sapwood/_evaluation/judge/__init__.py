"""The judge: a language model that scores replies by a rubric."""
