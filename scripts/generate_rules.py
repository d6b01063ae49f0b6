"""Generate rules and prove them. The same as `rulegen generate`."""

import sys

from rulegen.cli import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
