"""Data checks: statistics of the training data, and other data compared with them."""
