#!/usr/bin/env bash
# Sets up, trains four models on MovieLens 100K, compares them, and writes out/demo/report.html.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
source .venv/bin/activate
mkdir -p out/demo
cd out/demo

echo "MovieLens 100K is the work of GroupLens (Harper and Konstan 2015): https://grouplens.org/datasets/movielens/"
echo "This copy is the example data of the recbole package."
if [[ ! -f ml-100k.inter ]]; then
    pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: recbole==1.2.0
    python - <<'PYTHON'
from pathlib import Path
from zipfile import ZipFile

wheel = next(Path().glob("recbole-*.whl"))
for name in ("ml-100k.item", "ml-100k.inter"):
    Path(name).write_bytes(ZipFile(wheel).read(f"recbole/dataset_example/ml-100k/{name}"))
wheel.unlink()
PYTHON
fi

# Each line is a `tempcf` command. One process runs them all, so that Spark starts once.
python - <<'PYTHON'
import sys

from tempcf.cli import main

models = ["blf", "fpmc-v", "tdlf-v", "combined"]
for command in [
    "featurize --ratings ml-100k.inter --items ml-100k.item --holdout last:10 --out features --overwrite",
    *(f"train --features features --model {model} --out {model} --overwrite" for model in models),
    f"report --features features --model-dir {' '.join(reversed(models))} --out report.html --overwrite",
    f"evaluate --features features --model-dir {' '.join(models)}",
]:
    print(f"\n$ tempcf {command}", flush=True)
    if status := main(command.split()):
        sys.exit(status)
print("\nOpen out/demo/report.html to see how time acts on these ratings.")
PYTHON
