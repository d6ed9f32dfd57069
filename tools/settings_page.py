"""Prints docs/settings.md from the core's table of settings."""

from horovod.common import _core

INTRODUCTION = """\
# Settings

A flag of `horovodrun` overrides a key in its `--config-file`, which overrides the variable. Sizes
are in bytes in a variable, and in MiB in a flag or key. Lists are separated by commas.

A bad value is an error that says what is allowed, and a misspelt name causes a warning. If Horovod
accepts a variable's value but it has no meaning here, such as a number out of range or an unknown
log level, horovod-ng warns and uses the default.

The sizes, the back ends, the hierarchy, autotuning and the drift check must be the same on every
rank. A rank that lacks such a variable takes the others' value, and two different values are an
error. The back ends are an exception, since images often keep those variables from building
Horovod: different values cause a warning, and mean auto.

Other pages have the variables that are [read by the build](install.md), `HOROVOD_NCCL_HOME` for
[GPUs](gpu.md), and those by which [ranks meet](clusters.md#how-ranks-meet) with no launcher:
`HOROVOD_RENDEZVOUS`, `HOROVOD_SECRET_KEY`, `HOROVOD_RANK`, `HOROVOD_SIZE` and `HOROVOD_HOSTNAME`.

| variable | flag | config key | default | meaning |
| --- | --- | --- | --- | --- |"""


def page() -> str:
    rows = [INTRODUCTION]
    for setting in _core.settings():
        flags = ", ".join(f"`{flag}`" for flag in setting.flags.split())
        if setting.negated_flags:
            flags += "; off: " + ", ".join(f"`{flag}`" for flag in setting.negated_flags.split())
        choices = f" Values: {', '.join(setting.choices.split())}." if setting.choices else ""
        opposite, _, name = setting.config_key.rpartition(" ")
        key = f"`{name}`{' (the opposite)' * bool(opposite)}" if name else ""
        cells = [f"`{setting.variable}`", flags, key, setting.default, setting.help + choices]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(page())
