"""`spark-submit jobs/featurize.py OPTIONS` is equivalent to `tempcf featurize OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["featurize", *sys.argv[1:]]))
