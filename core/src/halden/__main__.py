"""`python -m halden`."""

import sys

from halden.cli import main

if __name__ == "__main__":
    sys.exit(main())
