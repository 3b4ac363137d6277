"""Settings, hardware, storage and formats: what every other layer stands on."""
