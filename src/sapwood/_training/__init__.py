"""The loop, the model runner, the optimizer, the schedule and the meters."""
