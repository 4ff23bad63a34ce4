"""Model and config classes from outside the libraries get the contract of the release that they were written for."""
