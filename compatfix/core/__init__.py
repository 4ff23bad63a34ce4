"""The record of a fix, the catalogue and the settings; and the gate, through which every patch acts."""
