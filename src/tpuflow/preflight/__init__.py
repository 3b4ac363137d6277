"""Settings checked against the data, the model and the storage, before any chip is asked for."""
