"""Sources, file formats, processors, shards and the input pipeline."""
