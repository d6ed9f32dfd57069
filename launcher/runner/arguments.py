"""horovodrun's command line. The flags for settings come from the core's table."""

import argparse
from collections.abc import Callable

import horovod
from horovod.common import _core

_MEBIBYTE = 1 << 20


def _process_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, at least 1")
    return int(text)


def _value_reader(setting: _core.Setting) -> Callable[[str], str]:
    def read(text: str) -> str:
        if setting.type == "bytes":
            try:
                text = str(int(float(text) * _MEBIBYTE))
            except (ValueError, OverflowError):
                raise argparse.ArgumentTypeError(f"'{text}' is not a number of MiB") from None
        try:
            _core.parse_setting(setting.variable, text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return read


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings (each flag sets the variable in brackets)")
    for setting in _core.settings():
        flags, variable = setting.flags.split(), setting.variable
        text = f"{setting.help} [{variable}]"
        if flags and setting.type == "boolean":
            group.add_argument(*flags, dest=variable, action="store_const", const="1", help=text)
            group.add_argument(
                *setting.negated_flags.split(), dest=variable, action="store_const", const="0",
                help=f"The opposite of {flags[0]}.",
            )  # fmt: skip
        elif flags:
            metavar = {"bytes": "MIB", "choice": "|".join(setting.choices.split())}.get(
                setting.type
            )
            group.add_argument(
                *flags,
                dest=variable,
                type=_value_reader(setting),
                metavar=metavar or "N",
                help=text,
            )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        usage="horovodrun -np N [options] COMMAND ...",
        description="Runs COMMAND as the N ranks of one job.",
    )
    add = parser.add_argument
    add("-v", "--version", action="version", version=horovod.__version__)
    add("-np", "--num-proc", type=_process_count, metavar="N", help="How many ranks to start.")
    add("-cb", "--check-build", action="store_true", help="Show what this build contains.")
    add("-H", "--hosts", help="NAME:SLOTS, separated by commas. Each must be this host.")
    add("--verbose", action="store_true", help="Show each rank's process and back end.")
    add(
        "--output-filename", metavar="DIR", help="Also save output as DIR/rank.N/stdout and stderr."
    )
    add(
        "-prefix-timestamp", "--prefix-output-with-timestamp", dest="timestamps",
        action="store_true", help="Put the time before each line of output.",
    )  # fmt: skip
    add("--disable-cache", action="store_true", help="Does nothing: the launcher has no cache.")
    controller = parser.add_mutually_exclusive_group()
    for name, text in (
        ("gloo", "Ranks meet through the launcher's store, which is the default."),
        ("mpi", "Ranks meet through MPI, which this build lacks."),
    ):
        controller.add_argument(
            f"--{name}", dest="HOROVOD_CONTROLLER", action="store_const", const=name, help=text
        )
    _add_settings(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="What each rank runs.")
    return parser


def settings_of(arguments: argparse.Namespace) -> dict[str, str]:
    """The variables that the flags set."""
    values = {
        setting.variable: getattr(arguments, setting.variable, None) for setting in _core.settings()
    }
    return {variable: value for variable, value in values.items() if value is not None}
