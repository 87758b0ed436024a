"""The probe of shared storage. A link to the driver's working directory simulates a mount that executors lack."""

import subprocess
import sys
from pathlib import Path

import pytest

from tempcf import TempcfError
from tempcf.spark import shared_storage
from tempcf.spark.packaging import _build_archive
from tempcf.spark.shared_storage import check_shared_storage
from tempcf.storage.paths import StoragePath


@pytest.fixture
def private_directory(spark, tmp_path, monkeypatch):
    """A path that resolves to `tmp_path` in this process only, with the master treated as a cluster's."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs Linux's /proc")
    monkeypatch.setattr(shared_storage, "is_local", lambda spark: False)
    monkeypatch.chdir(tmp_path)
    return StoragePath("/proc/self/cwd")


def test_shared_storage_passes_and_is_left_unchanged(spark, private_directory, tmp_path):
    (tmp_path / "weights").write_bytes(b"1234")
    check_shared_storage(spark, StoragePath(tmp_path / "scratch"), readable={StoragePath(tmp_path / "weights"): 4})
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]


def test_private_storage_is_rejected(spark, private_directory, tmp_path):
    with pytest.raises(TempcfError, match="does not see the file that the driver wrote in /proc/self/cwd/scratch"):
        check_shared_storage(spark, private_directory / "scratch")
    assert not list(tmp_path.iterdir())
    (tmp_path / "weights").write_bytes(b"1234")
    with pytest.raises(TempcfError, match="cannot read /proc/self/cwd/weights"):
        check_shared_storage(spark, readable={private_directory / "weights": 4})


def test_job_modules_import_from_the_distributed_archive(tmp_path):
    """Executors have the archive on a relative path, and import a job's module to call its functions."""
    (tmp_path / "package.zip").write_bytes(_build_archive())
    script = (
        "import sys; sys.path.insert(0, './package.zip'); import tempcf.cluster.recommend as job; "
        "assert job.__file__.startswith('./package.zip')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
