"""Device meshes, and applying a layout to a model that was written for one device."""
