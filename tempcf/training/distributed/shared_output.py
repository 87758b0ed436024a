"""Checks that all ranks write to one directory, and collects the digests of what they wrote."""

import socket
from collections.abc import Mapping

from tempcf.errors import TempcfError
from tempcf.storage.checksums import FileDigest
from tempcf.storage.committers import get_published_path
from tempcf.storage.paths import StoragePath
from tempcf.training.distributed.process_group import ProcessGroup

PROBE_DIRECTORY = "_probe"


def all_gather_digests(process_group: ProcessGroup, digests: Mapping[str, FileDigest]) -> dict[str, FileDigest]:
    """Return the union of `digests`, by file name, over the ranks of `process_group`."""
    merged_digests: dict[str, FileDigest] = {}
    for rank_digests in process_group.all_gather_objects(digests):
        merged_digests.update(rank_digests)
    return merged_digests


def write_probe(directory: StoragePath) -> None:
    """Write a probe file into `directory`, from the process that will commit it."""
    (directory / PROBE_DIRECTORY / "committer").write_bytes(b"")


def is_probe_visible(directory: StoragePath) -> bool:
    """Return whether this process sees the file that `write_probe` wrote into `directory`."""
    return (directory / PROBE_DIRECTORY / "committer").is_file()


def check_directory_shared(directory: StoragePath, process_group: ProcessGroup) -> None:
    """Verify that every rank sees the committer's probe file, and that rank 0 sees a probe file of every rank.

    Args:
        directory: The staged output, after `write_probe`.
        process_group: The workers, which must all call this function.

    Raises:
        TempcfError: In every rank, if one of them does not share `directory`.
    """
    probes = [directory / PROBE_DIRECTORY / f"rank-{rank}" for rank in range(process_group.world_size)]
    local_problem = None
    try:
        if is_probe_visible(directory):
            probes[process_group.rank].write_bytes(b"")
        else:
            local_problem = "does not see the probe file that the job wrote there"
    except (OSError, TempcfError) as error:
        local_problem = f"cannot write there ({error})"
    reports = process_group.all_gather_objects((socket.gethostname(), local_problem))
    is_visible = process_group.broadcast_object(
        [probe.is_file() for probe in probes] if process_group.rank == 0 else None
    )

    failures = [(rank, host, problem) for rank, (host, problem) in enumerate(reports) if problem]
    for rank, (host, _) in enumerate(reports):
        if not is_visible[rank]:
            failures.append((rank, host, "wrote a probe file that worker 0 does not see"))
    if failures:
        rank, host, problem = failures[0]
        raise TempcfError(
            f"--out {get_published_path(directory.parent)} is not on shared storage: worker {rank} on {host} "
            f"{problem}. Use a path that every machine mounts, or a URI such as s3://bucket/path."
        )
