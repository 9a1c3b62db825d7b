"""`plan --measure`: times the parts of a step on the hardware at hand, and corrects the time model by them."""
