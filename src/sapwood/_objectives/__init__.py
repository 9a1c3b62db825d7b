"""What is minimised: one file for each method, which holds its loss and a plain reference for `verify`."""
