#!/usr/bin/env bash
# Installs tempcf outside the checkout, from a wheel and from the git URL, and runs it with nothing activated.
# Then reads features through petastorm, in an environment of its own, and compares the arrays with pyarrow's.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python="${PYTHON:-python3}"
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
install() { "$1/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" "${@:2}"; }
run_unactivated() { env -u VIRTUAL_ENV -u PYTHONPATH -u PYSPARK_PYTHON -u SPARK_HOME PATH=/usr/bin:/bin "$@"; }

"$python" -m venv installed
git clone --quiet "$root" source
installed/bin/python -m pip wheel --quiet --disable-pip-version-check --no-deps ./source
for origin in "$work_directory"/tempcf-*.whl "git+file://$root"; do
    installed/bin/python -m pip uninstall --quiet --yes tempcf 2> /dev/null
    install installed "$origin"
    run_unactivated installed/bin/tempcf generate --ratings-count 20000 --out ratings --overwrite > /dev/null
    run_unactivated installed/bin/tempcf run --ratings ratings --out run --overwrite | tail -n 1
    test -s run/report.html
    echo "Installed from $origin: run works."
done
(source installed/bin/activate && spark-submit "$(tempcf script)" evaluate --features run/evaluation/features --model-dir run/evaluation/model)

"$python" -m venv petastorm
install petastorm pyarrow==14.0.2 "numpy==1.26.*" "pandas==2.2.*" numba platformdirs psutil pydantic pyyaml safetensors tqdm \
    dill diskcache future packaging pyzmq six fsspec
install petastorm --no-deps petastorm==0.13.1 pyspark py4j "$work_directory"/tempcf-*.whl
petastorm/bin/tempcf train --features run/features --model fpmc-v --reader petastorm --out by-petastorm | tail -n 1
petastorm/bin/python - <<'PYTHON'
import numpy as np

from tempcf.data.histories import COLUMN_TYPES
from tempcf.storage.feature_dataset import FeatureDataset

datasets = [FeatureDataset("run/features", reader) for reader in ("pyarrow", "petastorm")]
for shard in range(datasets[0].shard_count):
    (ids, expected), (other_ids, actual) = (dataset.read_shard(shard, COLUMN_TYPES) for dataset in datasets)
    assert ids.equals(other_ids) and len(ids)
    for name in ("offsets", "mean_day", "columns"):
        np.testing.assert_equal(getattr(expected, name), getattr(actual, name))
print("petastorm gives the same arrays as pyarrow.")
PYTHON
