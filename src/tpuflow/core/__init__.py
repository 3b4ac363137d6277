"""Errors, manifests, schemas, progress and storage: what every other package stands on."""
