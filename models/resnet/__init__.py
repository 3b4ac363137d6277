"""The family `resnet`."""
