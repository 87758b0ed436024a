"""`spark-submit "$(tempcf script)" JOB OPTIONS` is equivalent to `tempcf JOB OPTIONS`."""

import sys

from tempcf.cli import main

if __name__ == "__main__":
    sys.exit(main())
