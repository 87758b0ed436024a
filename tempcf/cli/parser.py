"""Parses the command line. The settings are imported only once a command is known, which keeps `--help` fast."""

import argparse
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tempcf.cli.arguments import CommandArguments, format_flag
from tempcf.cli.commands import COMMANDS
from tempcf.errors import TempcfError

if TYPE_CHECKING:
    from tempcf.settings.job import JobSettings

# The config keys of all commands that are not settings.
_ARGUMENT_NAMES = frozenset(
    [option.name for command in COMMANDS.values() for option in command.paths]
    + [option.name for command in COMMANDS.values() for option in command.flags]
)
_SPARK_SETTINGS = frozenset({"master", "spark"})  # every job reads them


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise TempcfError with `message`, where argparse would print the usage and exit."""
        raise TempcfError(f"{message}. See {self.prog} --help.")


def parse_arguments(arguments: Sequence[str]) -> tuple[str, CommandArguments, "JobSettings"]:
    """Parse and validate a command line. An option overrides `--set`, which overrides `--config`.

    Args:
        arguments: The command line, without the program name.

    Returns:
        The command's key in `COMMANDS`, its paths and flags, and the settings.

    Raises:
        TempcfError: If an option is unknown, missing or invalid, or has no effect on the command.
        SystemExit: After printing the help for `--help`.
    """
    parser = _build_parser(arguments[0] if arguments else None)
    if not arguments:
        parser.print_help(sys.stderr)
    parsed = vars(parser.parse_args(arguments))

    from tempcf.applicability import check_applicable
    from tempcf.cli.config_file import apply_assignments, read_config
    from tempcf.settings.job import JobSettings
    from tempcf.spark.sql_settings import check_pinned_settings

    job = parsed.pop("job")
    log_level = parsed.pop("log_level") or logging.INFO
    config_path = parsed.pop("config", None)
    assignments = parsed.pop("set", None) or []
    options = {name: value for name, value in parsed.items() if value is not None}

    config = read_config(config_path) if config_path else {}
    if job == "recommend":
        config.pop("users", None)  # in a config that all jobs use, this is the file of user features
    assigned = apply_assignments({}, assignments)
    for name, value in assigned.items():
        if name in _ARGUMENT_NAMES and name not in parsed:
            raise TempcfError(f"--set {name}={value} does not apply to {job}, which has no {format_flag(name)}.")
    values = apply_assignments(config, assignments) | options

    explicit_settings = frozenset(assigned | options) - _ARGUMENT_NAMES - _SPARK_SETTINGS
    command_arguments = _build_command_arguments(job, values, explicit_settings, log_level)
    settings = JobSettings.from_mapping({name: value for name, value in values.items() if name not in _ARGUMENT_NAMES})
    check_pinned_settings(settings.spark)
    # A preset may find an item file next to the ratings, so the handlers repeat the check once that is known.
    check_applicable(job, explicit_settings, settings, {*command_arguments.paths_by_option, "items"})
    return job, command_arguments, settings


def _build_parser(selected_job: str | None) -> argparse.ArgumentParser:
    """Build a parser that lists every command, and has the options of `selected_job` only."""
    parser = _RaisingParser(
        prog="tempcf",
        description="Time-aware rating prediction on Spark.",
        epilog="Run `tempcf JOB --help` for the options of a job.",
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(title="jobs", dest="job", required=True, metavar="JOB")
    for job, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            job, help=command.summary, description=command.summary, usage=_format_usage(job), allow_abbrev=False
        )
        subparser.set_defaults(log_level=None)
        if job == selected_job:
            _add_options(subparser, job)
    return parser


def _format_usage(job: str) -> str:
    required_options = [f"{format_flag(option.name)} PATH" for option in COMMANDS[job].paths if option.required]
    return " ".join(["%(prog)s", *required_options, "[OPTIONS]"])


def _add_options(parser: argparse.ArgumentParser, job: str) -> None:
    from tempcf.applicability import JOB_SETTINGS
    from tempcf.cli.setting_options import add_setting_options

    path_group = parser.add_argument_group("inputs and outputs")
    for option in COMMANDS[job].paths:
        help_text = f"{option.help} (required)" if option.required else option.help
        if option.repeatable:
            path_group.add_argument(
                format_flag(option.name), metavar="PATH", help=help_text, action="extend", nargs="+"
            )
        else:
            path_group.add_argument(format_flag(option.name), metavar="PATH", help=help_text)
    for flag in COMMANDS[job].flags:
        path_group.add_argument(format_flag(flag.name), action="store_true", default=None, help=flag.help)

    verbosity = parser.add_argument_group("logging").add_mutually_exclusive_group()
    verbosity.add_argument(
        "--quiet",
        dest="log_level",
        action="store_const",
        const=logging.WARNING,
        help="print only results, warnings and errors",
    )
    verbosity.add_argument(
        "--verbose", dest="log_level", action="store_const", const=logging.DEBUG, help="also print debug messages"
    )

    if job in JOB_SETTINGS:
        config_group = parser.add_argument_group(
            "configuration", "An option overrides --set, which overrides --config."
        )
        config_group.add_argument("--config", metavar="FILE", help="YAML file with any of the paths and settings")
        config_group.add_argument(
            "--set", action="append", metavar="KEY=VALUE", help="any setting of this job, or a spark.* property"
        )
        add_setting_options(parser, job)


def _build_command_arguments(
    job: str, values: Mapping[str, Any], explicit_settings: frozenset[str], log_level: int
) -> CommandArguments:
    """Select the paths and flags of `job` from `values`, and check that the required paths are present."""
    attributes: dict[str, Any] = {}
    paths_by_option = {}
    for option in COMMANDS[job].paths:
        value = values.get(option.name)
        if not value:
            if option.required:
                raise TempcfError(f"{job} needs {format_flag(option.name)}: {option.help}.")
            continue
        paths = [str(path) for path in value] if option.repeatable and isinstance(value, list) else [str(value)]
        paths_by_option[option.name] = paths
        attributes[option.attribute or option.name] = paths if option.repeatable else paths[0]
    for flag in COMMANDS[job].flags:
        attributes[flag.name] = str(values.get(flag.name)).lower() == "true"  # `--set` supplies a string
    return CommandArguments(
        **attributes, paths_by_option=paths_by_option, explicit_settings=explicit_settings, log_level=log_level
    )
