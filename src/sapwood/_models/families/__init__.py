"""Each family, as the way from its transformers config to a `ModelConfig`."""
