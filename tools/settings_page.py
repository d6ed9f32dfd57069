"""Prints docs/settings.md from the core's table of settings."""

from horovod.common import _core

INTRODUCTION = """\
# Settings

Set a variable, or give `horovodrun` its flag, which wins. A variable for a size is in bytes, and
its flag in MiB. A bad value is an error that says what is allowed, and a name that is nearly right
gets a warning. The three sizes must be the same on every rank.

| variable | flag | default | meaning |
| --- | --- | --- | --- |"""


def page() -> str:
    rows = [INTRODUCTION]
    for setting in _core.settings():
        flags = ", ".join(f"`{flag}`" for flag in setting.flags.split())
        if setting.negated_flags:
            flags += "; off: " + ", ".join(f"`{flag}`" for flag in setting.negated_flags.split())
        choices = f" Values: {', '.join(setting.choices.split())}." if setting.choices else ""
        rows.append(
            f"| `{setting.variable}` | {flags} | {setting.default} | {setting.help}{choices} |"
        )
    return "\n".join(rows)


if __name__ == "__main__":
    print(page())
