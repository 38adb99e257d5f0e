"""The contract of closing, which every kind of thing that can be closed has to keep.

table     the cases, and what must be seen in each
kinds     an adapter for each kind. A new kind needs only that.
scene     plays a case on an adapter, and says what it saw
"""
