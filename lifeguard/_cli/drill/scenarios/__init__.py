"""What the children do: one module for each hazard, and two that measure."""
