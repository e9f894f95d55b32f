"""This package checks each rewritten model against its source, on small probe inputs."""
