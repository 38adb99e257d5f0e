"""What InferenceSession and Runtime share: how runs and loads are stopped, and memory given back."""
