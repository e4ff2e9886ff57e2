"""A Kubernetes on one machine, for the tests of `deploy/`."""
