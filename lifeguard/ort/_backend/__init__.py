"""What InferenceSession and Runtime share: stopping runs and loads, and giving memory back."""
