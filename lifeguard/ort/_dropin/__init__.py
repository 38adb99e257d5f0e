"""InferenceSession: the stock package's session, made safe to close.

session       the class that users see; `install`, `variants` and `stand_in` put it under others
reference     a session's handle on its engine, through shares, forks and pickles
engine        the stock session behind that handle; `descriptions` copies its metadata
calls         the ways to run it, each under its own `run_options`
binding       its IOBinding; `turns` notices threads that share one
recipe        what it takes to load it again; `options` and `providers` note its arguments
loading       one load from a recipe; `natives` follows the native session to its end
"""
