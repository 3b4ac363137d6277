"""The tasks: a loss, metrics and predictions, in a file each."""
