"""The kinds of native resource that most bindings need."""
