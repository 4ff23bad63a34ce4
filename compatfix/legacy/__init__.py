"""The two mechanisms that keep code written for an earlier release running: for overrides, and for arguments."""
