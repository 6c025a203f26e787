"""The Mixture-of-Experts layer: router, dispatchers and experts."""
