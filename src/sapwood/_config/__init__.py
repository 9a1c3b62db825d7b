"""The schema, YAML and overrides. Imports no heavy library, so that a mistake is refused at once."""
