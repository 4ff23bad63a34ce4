"""One module a bug, each with a `FIX` record, in folders by subject. `core.catalogue` finds them."""
