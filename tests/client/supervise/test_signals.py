"""The command's signals, terminal and exit are as they would be without `stepwatch run`."""

import fcntl
import os
import pty
import signal
import termios
from pathlib import Path

import psutil
import pytest

from tests.support.programs import free_port, wait_until

ENDING = "SELECT status, exit_code, signal FROM workers"
# Signals that come close together would be merged before a Python handler ran.
COUNTING = """
    import os, signal, sys
    heard = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    read, written = os.pipe()
    os.set_blocking(written, False)
    signal.set_wakeup_fd(written)
    for number in heard:
        signal.signal(number, lambda *_: None)
    print(os.getpid())
    while (number := os.read(read, 1)[0]) != signal.SIGUSR2:
        print(signal.Signals(number).name)
    print("done")
"""


def hear_rest(process, finish):
    """The supervisor takes signals in order, so a repeat would come before this one."""
    process.send_signal(signal.SIGUSR2)
    return finish(process)[0].split()


@pytest.mark.parametrize(
    ("script", "returncode", "ending"),
    [
        ("exit 0", 0, ("finished", 0, None)),
        ("exit 3", 3, ("failed", 3, None)),
        ("kill -SEGV $$", -signal.SIGSEGV, ("failed", None, signal.SIGSEGV)),
        ("kill -KILL $$", -signal.SIGKILL, ("failed", None, signal.SIGKILL)),
        ("kill -TERM $$", -signal.SIGTERM, ("stopped", None, signal.SIGTERM)),
    ],
)
def test_ends_as_the_command_did(supervised, finish, stored, script, returncode, ending):
    assert finish(supervised("sh", "-c", f"ulimit -c 0; {script}"), returncode) == ("", "")
    assert stored(ENDING) == [ending]


def test_input_output_and_open_files_are_the_commands(supervised, finish, write):
    read, written = os.pipe()
    Path(write("plain", f"cat; echo error >&2; echo extra > /dev/fd/{written}")).chmod(0o700)
    process = supervised("./plain", pass_fds=[written])
    os.close(written)
    assert finish(process, text="input") == ("input", "error\n")
    with os.fdopen(read) as extra:
        assert extra.read() == "extra\n"


@pytest.mark.parametrize(
    ("command", "returncode", "words"),
    [
        ("no-such-program", 127, "stepwatch: no-such-program: command not found\n"),
        ("./train.py", 126, "try `stepwatch run -- python ./train.py`\n"),
    ],
)
def test_command_that_cannot_start(supervised, finish, stored, write, command, returncode, words):
    write("train.py", "")
    assert finish(supervised(command), returncode)[1].endswith(words)
    assert stored("FROM workers") == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_signal_comes_once_whether_sent_to_us_or_to_the_group(
    supervised, finish, write, send, name
):
    process = supervised("python", write("job.py", COUNTING))
    process.stdout.readline()
    wait_until(lambda: len(process.children()) == 2)
    send(process.pid, signal.Signals[name])
    assert process.stdout.readline() == f"{name}\n"
    assert hear_rest(process, finish) == ["done"]


def test_signal_to_the_group_reaches_a_command_that_has_left_it(supervised, finish, write):
    process = supervised("python", write("job.py", "\n    import os; os.setsid()" + COUNTING))
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGUSR1)
    assert process.stdout.readline() == "SIGUSR1\n"
    assert hear_rest(process, finish) == ["done"]


def test_terminal_gives_input_one_ctrl_c_and_ctrl_z(supervised, finish, write):
    """The preamble plays a shell: it makes the supervisor the terminal's foreground job."""
    ours, theirs = pty.openpty()
    shell = """if True:
        import os, signal, sys
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        if job := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)"""
    program = write("job.py", "\n    print(input(), open('/dev/tty').isatty())" + COUNTING)
    process = supervised(
        *("python", program),
        preamble=shell,
        stdin=theirs,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.write(ours, b"typed\n")
    assert process.stdout.readline() == "typed True\n"
    job = psutil.Process(int(process.stdout.readline()))
    supervisor = job.parent()
    wait_until(lambda: len(supervisor.children()) == 2)
    os.write(ours, b"\x03")
    assert process.stdout.readline() == "SIGINT\n"
    os.write(ours, b"\x1a")
    wait_until(lambda: job.status() == supervisor.status() == psutil.STATUS_STOPPED)
    os.killpg(supervisor.pid, signal.SIGCONT)
    supervisor.send_signal(signal.SIGUSR2)
    assert finish(process) == ("done\n", "")
    os.close(ours)
    os.close(theirs)


def test_sigterm_that_kills_a_script_reaches_the_job_under_it(supervised, finish, stored, write):
    program = """
        import signal, sys, time, stepwatch
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit(0)))
        stepwatch.init()
        print("ready")
        time.sleep(100)"""
    process = supervised("sh", write("job.sh", f"python {write('job.py', program)}; echo next"))
    process.stdout.readline()
    process.terminate()
    process.wait()
    assert stored("SELECT status, signal FROM workers") == [("stopped", signal.SIGTERM)]
    assert process.stdout.read() == "saved\n"


def test_ignored_signal_stays_ignored(supervised, finish):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    process = supervised("sh", "-c", "kill -HUP $$ $PPID; echo alive", preamble=nohup)
    assert finish(process)[0] == "alive\n"


def test_sigkill_is_passed_on_and_leaves_no_folder(supervised, tmp_path):
    process = supervised("sleep", "100", env={"TMPDIR": str(tmp_path)})
    # The witness has been told its pid by the time that the supervisor reports.
    wait_until(lambda: process.num_threads() > 1)
    children = process.children()
    assert list(tmp_path.glob("stepwatch-run-*"))
    process.kill()
    assert process.communicate() == ("", "")
    wait_until(lambda: not list(tmp_path.glob("stepwatch-run-*")))
    assert len(children) == 2


def test_server_that_is_down_costs_a_warning_and_nothing_else(supervised, finish, site):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    output, errors = finish(supervised("sh", "-c", "echo hi; exit 3", flags=["--url", url]), 3)
    assert output == "hi\n"
    assert "`stepwatch resend`" in errors
    site.data = site.folder / "other"
    server = site.start(port=port, env={"STEPWATCH_DATA": str(site.data)})
    site.run("resend", "--url", url)
    server.settle()
    assert server.rows("SELECT exit_code FROM workers") == [{"exit_code": 3}]


def test_fault_of_the_supervisor_leaves_the_command_alone(supervised, finish):
    broken = "from stepwatch.client.supervise.workers import Workers; Workers.update = None"
    output, errors = finish(supervised("sh", "-c", "cat; exit 4", preamble=broken), 4, "hi")
    assert output == "hi"
    assert errors.count("a fault in watching the command") == 1
