"""One module a fault, each with a `FIX` record, in folders by subject. Importing one imports no heavy library."""
