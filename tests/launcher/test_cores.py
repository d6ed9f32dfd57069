"""CPU quotas, in trees of files that are laid out as /sys/fs/cgroup is."""

import pytest

from horovod.runner.placement.cores import quotas

V1 = "4:memory:/other\n2:cpu,cpuacct:/a/b\n0::/\n"


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "250000 100000", "c/cpu.max": "1 100000"}, [3]),
        ("0::/a/b:c\n", {"a/b:c/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        ("0::/\n", {"cpu.max": "400000 100000"}, [4]),
        ("", {"cpu.max": "400000 100000"}, [4]),
        (V1, version_1("a/b", "800000") | version_1("a", "200000") | version_1(".", "-1"), [8, 2]),
        (V1, version_1(".", "200000"), [2]),  # A container whose own cgroup is the mount's root.
        (V1, {}, []),
    ],
)
def test_quotas_of_the_cgroup_and_its_ancestors(tmp_path, groups, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(quotas(groups, tmp_path)) == expected
