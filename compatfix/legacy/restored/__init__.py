"""What upstream removed, written anew. Each module is imported when one of its names is first asked for."""
