"""Code written for an earlier release, and packages of different times."""
