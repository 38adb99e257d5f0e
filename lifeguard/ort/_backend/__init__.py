"""What InferenceSession and Runtime share: the one path by which a model is run.

runner   the run and close methods, and what a backend supplies
call     one run, and how it stops
values   copies of inputs and outputs
"""
