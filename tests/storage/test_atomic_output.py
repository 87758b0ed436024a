"""Committing outputs atomically, under failures, concurrent writers and killed processes."""

import itertools
import json
import os
import sys
from pathlib import Path

import pytest

from tempcf.errors import TempcfError
from tempcf.storage import committers, permissions
from tempcf.storage.atomic_output import check_output, publish
from tempcf.storage.manifest import open_output
from tempcf.storage.paths import StoragePath

every_kind = pytest.mark.parametrize("kind", ["model", "predictions", "run"])


def write_output(out, kind, content, overwrite=False, inputs=()):
    with publish(out, kind, overwrite, inputs) as staged_output:
        (staged_output.rejected_directory / f"{content.decode()}.parquet").write_bytes(content)
        assert not staged_output.directory.exists(), "Spark writes only to a directory that does not exist"
        (staged_output.directory / "part.parquet").write_bytes(content)
    return staged_output.manifest


def read_output(out, kind):
    manifest, data_directory = open_output(out, kind)
    return [(data_directory / name).read_bytes() for name in manifest.files]


@every_kind
def test_output_is_replaced_completely_and_only_with_overwrite(output_directory, kind):
    first_manifest = write_output(output_directory, kind, b"old")
    assert open_output(output_directory, kind)[0] == first_manifest
    with pytest.raises(TempcfError, match="--overwrite"):
        write_output(output_directory, kind, b"new")
    assert write_output(output_directory, kind, b"new", overwrite=True).id != first_manifest.id
    assert read_output(output_directory, kind) == [b"new"]
    assert [child.read_bytes() for child in (output_directory / "_rejected").list_children()] == [b"new"]
    has_grace_period = (
        kind == "model" and not output_directory.is_local
    )  # the old data file and its cleanup record stay
    assert len(output_directory.list_files()) == (5 if has_grace_period else 3)


@every_kind
def test_failure_leaves_only_the_old_output(output_directory, kind, tmp_path):
    write_output(output_directory, kind, b"old")
    expected_files = list(output_directory.list_files()), sorted(tmp_path.rglob("*"))
    with pytest.raises(ZeroDivisionError), publish(output_directory, kind, overwrite=True) as staged_output:
        (staged_output.directory / "part.parquet").write_bytes(b"partial")
        assert read_output(output_directory, kind) == [b"old"]
        raise ZeroDivisionError
    assert read_output(output_directory, kind) == [b"old"]
    assert (list(output_directory.list_files()), sorted(tmp_path.rglob("*"))) == expected_files


@pytest.mark.parametrize("kind", ["model", "predictions"])
def test_full_disk_during_commit_leaves_the_old_output(output_directory, kind, monkeypatch):
    write_output(output_directory, kind, b"old")
    write_bytes = StoragePath.write_bytes

    def fail_on_manifest(path, data_directory):
        if path.name == "_manifest.json":
            raise OSError(28, "No space left on device")
        write_bytes(path, data_directory)

    monkeypatch.setattr(StoragePath, "write_bytes", fail_on_manifest)
    with pytest.raises(TempcfError, match="No space left"):
        write_output(output_directory, kind, b"new", overwrite=True)
    assert read_output(output_directory, kind) == [b"old"]
    assert {
        (output_directory / name).read_bytes() for name in output_directory.list_files() if name != "_manifest.json"
    } == {b"old"}


@every_kind
@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_writers_commit_one_complete_output(output_directory, kind, overwrite):
    try:
        with publish(output_directory, kind, overwrite) as slow_output:
            (slow_output.directory / "part.parquet").write_bytes(b"slow")
            write_output(output_directory, kind, b"fast", overwrite)
    except TempcfError as error:
        assert "already exists" in str(error) and not overwrite
    assert read_output(output_directory, kind) == [b"slow" if overwrite else b"fast"]


def write_version(out, kind, content):
    """Replace `out`. Its file names are unique, as Spark's are, and a run contains a model."""
    with publish(out, kind, overwrite=True) as staged_output:
        (staged_output.directory / f"day=1/{content.decode()}.parquet").write_bytes(content)
        (staged_output.rejected_directory / f"{content.decode()}.parquet").write_bytes(content)
        if kind == "run":
            write_output(staged_output.directory / "model", "model", content)


def run_until_killed(function, operation_count):
    """Run `function` in a child that exits at its nth change to the file system. Return whether it got that far."""
    process_id = os.fork()
    if process_id == 0:
        remaining = itertools.count(operation_count, -1)

        def exit_when_due(event, _):
            if event in ("os.rename", "os.link", "os.remove", "os.rmdir", "delete") and next(remaining) == 0:
                os._exit(9)

        try:
            delete = StoragePath.delete
            StoragePath.delete = lambda path: (sys.audit("delete"), delete(path))
            sys.addaudithook(exit_when_due)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, 9)
    return exit_code == 9


@every_kind
@pytest.mark.parametrize("protocol", ["exchange", "two renames", "in place"])
def test_the_next_run_recovers_from_a_kill_at_any_step(tmp_path, kind, protocol, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if protocol == "two renames":
        monkeypatch.setattr(committers, "_swap_directories", lambda *directories: False)
    if protocol == "in place":
        monkeypatch.setattr(permissions, "can_create_sibling", lambda directory: not directory.exists())
    out = tmp_path / "out"
    write_version(out, kind, b"old")
    for operation_count in itertools.count():
        was_killed = run_until_killed(lambda: write_version(out, kind, b"killed"), operation_count)
        with pytest.raises(ZeroDivisionError), publish(out, kind, overwrite=True):
            raise ZeroDivisionError
        if (kind, protocol) == ("run", "in place"):  # each output inside is replaced by itself
            assert read_output(out / "model", "model") in ([b"old"], [b"killed"])
        else:
            assert set(read_output(out, kind)) & {b"old", b"killed"} in ({b"old"}, {b"killed"})
        write_version(out, kind, b"old")
        files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "_manifest.json"]
        assert [path.read_bytes() for path in files] == [b"old"] * (4 if kind == "run" else 2)
        if not was_killed:
            break
    assert operation_count > 2


def test_object_store_deletes_only_abandoned_staged_files(monkeypatch):
    out = StoragePath("mock:///cleanup/out")
    stale_file = out / f"data-{'0' * 32}" / "part.parquet"
    stale_file.write_bytes(b"killed")
    write_time = next(iter(out.list_files().values())).mtime.timestamp()
    monkeypatch.setattr(committers.time, "time", lambda: write_time + 3600)
    write_output(out, "model", b"old")
    assert stale_file.exists()
    monkeypatch.setattr(committers.time, "time", lambda: write_time + committers.ABANDONED_SECONDS + 3600)
    with publish(out, "model", overwrite=True):
        assert not stale_file.exists() and read_output(out, "model") == [b"old"]


def test_foreign_files_are_never_replaced(output_directory):
    (output_directory / "notes.txt").write_bytes(b"foreign")
    with pytest.raises(TempcfError, match=r"did not write, such as notes\.txt"):
        check_output(output_directory, "model", overwrite=True)
    with pytest.raises(TempcfError, match="is a file"):
        check_output(output_directory / "notes.txt", "model", overwrite=True)
    write_output(output_directory / "model", "model", b"old")
    with pytest.raises(TempcfError, match="is a model directory"):
        check_output(output_directory / "model", "features", overwrite=True)
    (output_directory / "model/.git/HEAD").write_bytes(b"foreign")
    with pytest.raises(TempcfError, match=r"such as \.git"):
        check_output(output_directory / "model", "model", overwrite=True)


@pytest.mark.parametrize(
    ("source", "relation"),
    [("a/b/r.csv", "contains"), ("a", "is inside"), ("a/b", "is"), ("a/*", "is"), ("link", "is inside")],
)
def test_output_must_not_overlap_the_inputs(tmp_path, source, relation):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    check_output(tmp_path / "a/b", "model", inputs=[tmp_path / "a/*.csv", tmp_path / "a/bb", None])
    with pytest.raises(TempcfError, match=f"{relation} the input"):
        check_output(tmp_path / "a/b", "model", True, {"ratings": [str(tmp_path / source)]})


def test_manifest_contains_no_credentials(tmp_path):
    with publish(
        tmp_path / "out", "model", inputs={"ratings": "s3a://key:secret@bucket/r?token=secret"}
    ) as staged_output:
        staged_output.fields["settings"] = {
            "format_options": "user=bob,password=secret",
            "spark": {"spark.any.key": "secret"},
        }
    text = (tmp_path / "out/_manifest.json").read_text()
    assert "secret" not in text and json.loads(text)["inputs"] == {"ratings": "s3a://bucket/r"}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda manifest, data_file: data_file.unlink(), r"part\.parquet is missing"),
        (lambda manifest, data_file: data_file.write_bytes(b"o"), "has 1 bytes, not 3"),
        (lambda manifest, data_file: manifest.write_text("{"), "is corrupt"),
        (lambda manifest, data_file: manifest.unlink(), "has no _manifest"),
        (lambda manifest, data_file: manifest.write_text('{"format_version": 99}'), "format version 99"),
        (
            lambda manifest, data_file: manifest.write_text(manifest.read_text().replace(": 3", ": 4")),
            "json is corrupt",
        ),
        (
            lambda manifest, data_file: manifest.write_text(manifest.read_text().replace("model", "run")),
            "is a run directory",
        ),
    ],
)
def test_invalid_output_is_rejected_with_its_cause(tmp_path, corrupt, message):
    out = tmp_path / "out"
    corrupt(out / "_manifest.json", Path(out, write_output(out, "model", b"old").data, "part.parquet"))
    with pytest.raises(TempcfError, match=message):
        open_output(out, "model")
