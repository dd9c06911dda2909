"""Scattering, gathering and reducing arrays across devices."""
