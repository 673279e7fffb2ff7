"""The entry point for torchrun: the same as `codistill train`."""

import sys

from codistill.commands import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
