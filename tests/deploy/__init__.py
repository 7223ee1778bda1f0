"""Tests of the container images and the Helm chart."""
