import shutil
import subprocess
import uuid

import pytest

from tempcf.storage.paths import StoragePath


@pytest.fixture(params=["local", "object store"])
def output_directory(request, tmp_path):
    """A nonexistent directory, on disk or in pyarrow's in-memory file system, which stands for an object store."""
    return StoragePath(tmp_path / "out") if request.param == "local" else StoragePath(f"mock:///{uuid.uuid4().hex}/out")


@pytest.fixture
def unshare_command():
    """The command prefix that runs a program in a private mount namespace."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are unavailable")
    return ["unshare", "-m"]
