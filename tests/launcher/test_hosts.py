"""Hostfiles and -H, as people write them. No name in here is ever looked up."""

import os

import pytest

from harness import horovodrun, lines_of
from horovod.runner.placement.hosts import HOSTFILE_LIMIT, Host, choose_hosts

A2_B2 = [Host("a", 2), Host("b", 2)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, size):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return choose_hosts(None, "file", size)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "a slots=2\nb slots=2\n",
        "a:2\nb:2",
        "a: 2\nb : 2\n",
        "a 2\nb\t2\n",
        "a:2,b:2\n",
        "a slots = 2\nb slots= 2\n",
        "a SLOTS=2\nb:2 slots=2\n",
        "a slots=2 max_slots=8\nb max-slots=8 slots=2\n",
        "a max_slots=2\nb slots=2 max_slots=2\n",
        "a np=2\nb cpu=2\n",
        "# c slots=9\na slots=2 # fast, new\nb:2#slow\n",
        "\n\n  a slots=2  \n \t\n\tb\tslots=2\t\n\n",
        "a\xa0slots=2\nb slots=2\n",
        "a slots=2\r\nb slots=2\r\n\x1a",
        "a slots=2\rb slots=2\r",
        "\ufeffa slots=2\n\ufeffb slots=2\n",
        "a slots=2\r\nb slots=2\r\n".encode("utf-16"),
        "# salle des machines, côté est\na:2\nb:2\n".encode("latin-1"),
        "a\na\nb\nb\n",
        "a\nb\nA\nb slots=1\n",
        "head slots=0\na:2\nb:2\n",
        "a:2\nb:8\nc:8\n",
    ],
)
def test_ways_to_write_two_hosts(read, content):
    assert read(content, 4) == A2_B2


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("a", Host("a", 1)),
        ("GPU_01.rack-2.example.", Host("GPU_01.rack-2.example.", 1)),
        ("192.0.2.1:3", Host("192.0.2.1", 3)),
        ("ann@a:2", Host("a", 2, user="ann")),
        ("ann@corp.example@a", Host("a", 1, user="ann@corp.example")),
        ("a user=ann slots=2", Host("a", 2, user="ann")),
        ("a port=2222", Host("a", 1, port=2222)),
        ("a port = 2222 slots=2", Host("a", 2, port=2222)),
        ("2001:db8::1", Host("2001:db8::1", 1)),
        ("2001:db8::1:2 slots=3", Host("2001:db8::1:2", 3)),
        ("2001:DB8:0:0:0:0:0:1:3", Host("2001:db8::1", 3)),
        ("[2001:db8::1:2]", Host("2001:db8::1:2", 1)),
        ("ann@[::1]:3", Host("::1", 3, user="ann")),
        ("fe80::1%eth0 slots=2", Host("fe80::1%eth0", 2)),
    ],
)
def test_one_entry(read, entry, host):
    assert read(entry, host.slots) == choose_hosts(entry, None, host.slots) == [host]
    with pytest.raises(ValueError, match=f"has only {host.slots} slot"):
        read(entry, host.slots + 1)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("-v", "starts with '-'"),
        ("-oPort=1 slots=2", "starts with '-'"),
        ("ann@-v", "starts with '-'"),
        ("-v@a", "'-v' is not a user's name"),
        ("@a", "'' is not a user's name"),
        ("a;b", "'a;b' is not a host's name"),
        ("$(a)", "'$(a)' is not a host's name"),
        ("[fe80::1%$a]", "is not a host's name"),
        ("n[1-2]", "'n[1-2]' is not a host's name"),
        ("a,2", "'2' is not a host's name"),
        ("a:22:2", "'a:22' is not a host's name"),
        (":2", "'' is not a host's name"),
        ("slots=2", "does not start with a host's name"),
        ("a:", "slots is ''"),
        ("a slots=two", "slots is 'two'; it must be a whole number"),
        ("a slots=-1", "slots is '-1'"),
        ("a slots=1.5", "slots is '1.5'"),
        pytest.param("a:" + "9" * 5000, "slots is '999", id="long"),
        ("a:2 slots=3", "slots is given twice"),
        ("a slots=3 max_slots=2", "more than max_slots"),
        ("a slot=2", "did you mean slots="),
        ("a b", "the next host needs a new line"),
        ("a port=70000", "from 1 to 65535"),
        ("2001:db8::1:2", "write [2001:db8::1]:2 or [2001:db8::1:2]"),
        ("ann@first", "listed with another user before"),
    ],
)
def test_a_bad_entry_is_reported_with_its_place(read, entry, message):
    with pytest.raises(ValueError, match=r"^file:3: ") as in_file:
        read(f"# Used or not, every line is checked.\r\nfirst\r\n{entry}\r\n", 1)
    with pytest.raises(ValueError, match=r"^hosts: ") as in_flag:
        choose_hosts(f"first,{entry}", None, 1)
    assert message in str(in_file.value) and message in str(in_flag.value)
    assert len(str(in_file.value)) < 250


def test_hosts_are_filled_in_order():
    assert choose_hosts("a:1, b:4, a:1, c:2,", None, 4) == A2_B2


def test_two_ports_are_two_hosts(read):
    assert read("a port=1\na port=2\na port=1", 3) == [Host("a", 2, port=1), Host("a", 1, port=2)]


def test_what_is_no_list_of_hosts(read):
    with pytest.raises(ValueError, match="the hostfile file lists no host"):
        read("# nothing\n", 1)
    with pytest.raises(ValueError, match="hosts lists no host"):
        choose_hosts("", None, 1)
    with pytest.raises(ValueError, match="file:2: it has a NUL byte"):
        read(b"a\nb\0", 1)
    with pytest.raises(ValueError, match="cannot read the hostfile 'absent': No such file"):
        choose_hosts(None, "absent", 1)
    with pytest.raises(ValueError, match="Is a directory"):
        choose_hosts(None, ".", 1)
    with pytest.raises(ValueError, match="give only one"):
        choose_hosts("a", "file", 1)


def test_the_size_limit(read):
    assert read("a".ljust(HOSTFILE_LIMIT), 1) == [Host("a", 1)]
    with pytest.raises(ValueError, match="file: it is larger than 4 MiB"):
        read("a".ljust(HOSTFILE_LIMIT + 1), 1)
    with pytest.raises(ValueError, match="larger than 4 MiB"):
        choose_hosts(None, "/dev/zero", 1)


def test_a_pipe():
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write("a:2\nb:2\n")
        assert choose_hosts(None, f"/dev/fd/{reading}", 4) == A2_B2


def test_horovodrun_uses_a_hostfile_and_reports_a_bad_one(tmp_path):
    command = ("-np", 2, "-hostfile", "file", "echo $HOROVOD_LOCAL_SIZE")
    (tmp_path / "file").write_text("localhost\nlocalhost\n")
    assert lines_of(horovodrun(*command, cwd=tmp_path).stdout, 1) == ["2"]
    (tmp_path / "file").write_text("localhost\nlocalhost slots=x\n")
    done = horovodrun(*command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("horovodrun: file:2: slots is 'x'")
