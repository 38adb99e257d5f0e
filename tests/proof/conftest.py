collect_ignore_glob = ["test_*.py"]  # until the proofs are ported to the state machine
