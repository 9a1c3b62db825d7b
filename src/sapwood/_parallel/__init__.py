"""The ranks, their mesh, sharding a model over it, and launching and watching them."""
