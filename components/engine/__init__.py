"""What training, evaluation and prediction share on the devices."""
