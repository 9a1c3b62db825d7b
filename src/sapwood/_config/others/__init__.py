"""Other trainers' configs, put into our settings."""
