"""Small bindings of real libraries, written with public names only. cairo's is in examples/."""
