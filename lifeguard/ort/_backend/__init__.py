"""What InferenceSession and Runtime share: the run and close methods, and how a run stops."""
