"""One decoder, a short description per family, and weights in and out. Written for one device."""
