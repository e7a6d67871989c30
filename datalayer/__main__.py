"""`python -m datalayer`."""

import sys

from datalayer.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
