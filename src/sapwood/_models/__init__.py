"""The tuned decoder and its layers, a short description for each family, and weights in. Written for one device."""
