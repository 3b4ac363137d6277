"""`model.init_from`: the weights that a run starts from."""
