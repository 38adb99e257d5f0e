"""`python -m lifeguard` is the `lifeguard` command."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
