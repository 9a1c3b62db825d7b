"""What is done with a trained model: export, generation, evaluation."""
