"""The entry point for torchrun: the same as `codistill train`."""

import sys

from codistill.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
