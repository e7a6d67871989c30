#!/usr/bin/env python
"""`datalayer preview`, from a clone: python scripts/preview_dataset.py FILES --vocab FILE."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from datalayer.commands.main import main

    sys.exit(main(["preview", *sys.argv[1:]]))
