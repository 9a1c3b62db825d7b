"""Files to records to examples to steps to forests."""
