"""OpenAI's protocol over HTTP, in front of an engine. Only `app`, `guard` and `listener` need the `serve` extra."""
