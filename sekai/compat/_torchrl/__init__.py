"""The bridge to TorchRL, and masked distributions for its actors."""
