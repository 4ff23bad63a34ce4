"""Compares published model code on a current release with the release that it was written for."""
