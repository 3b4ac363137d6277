"""From the columns of a file to a model's inputs."""
