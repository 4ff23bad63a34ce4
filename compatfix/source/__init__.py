"""Will this code run here? It is parsed and held against the tables of earlier names. None of it is run."""
