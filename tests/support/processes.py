"""Runs the `modeld` command as a user would."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

TIMEOUT_S = 120


class Process:
    def __init__(self, arguments, environment):
        command = [sys.executable, "-m", "modeld", *map(str, arguments)]
        self.popen = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        self.pid, self.log, self.output = self.popen.pid, "", ""
        self._seen, self._ended, self._changed = 0, False, threading.Condition()
        self._readers = [threading.Thread(target=read, daemon=True) for read in (self._read_log, self._read_output)]
        for reader in self._readers:
            reader.start()

    def _read_log(self):
        with self.popen.stderr as lines:
            for line in lines:
                with self._changed:
                    self.log += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read_output(self):
        with self.popen.stdout as output:
            self.output = output.read()

    def expect(self, text):
        """Waits for a line that comes after the one last expected."""
        with self._changed:
            self._changed.wait_for(lambda: text in self.log[self._seen :] or self._ended, TIMEOUT_S)
            assert text in self.log[self._seen :], f"no {text!r} in:\n{self.log}"
            self._seen = self.log.index(text, self._seen) + len(text)
        return self

    def ever(self, text):
        """For a helper's line, which may come before or after the loop's own."""
        self._seen = 0
        return self.expect(text)

    def wait(self, code=0, timeout_s=TIMEOUT_S):
        assert self.popen.wait(timeout_s) == code, self.log
        for reader in self._readers:
            reader.join(TIMEOUT_S)  # the pipes close only once every child is gone too
        assert self._ended
        assert "Traceback" not in self.log, self.log
        return self

    def stop(self):
        self.popen.terminate()
        return self.wait()

    @property
    def errors(self):
        return [line for line in self.log.splitlines() if line.startswith("error: ")]

    @property
    def warnings(self):
        return [line for line in self.log.splitlines() if line.startswith("warning: ")]


class Processes(contextlib.AbstractContextManager):
    def __init__(self, environment):
        self._environment, self._started = environment, []

    def start(self, *arguments, **environment):
        variables = os.environ | self._environment | {name: str(value) for name, value in environment.items()}
        self._started.append(Process(arguments, variables))
        return self._started[-1]

    def __call__(self, *arguments, **environment):
        return self.start(*arguments, **environment).wait()

    def refuses(self, *arguments, code=2, **environment):
        """The one error line that it ends with."""
        (error,) = self.start(*arguments, **environment).wait(code).errors
        return error

    def __exit__(self, *_):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
            print(process.log, file=sys.stderr)


def children(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def title(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes().strip(b"\0 ").decode()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def child_named(pid, name):
    """A helper takes its title once it has imported, which may be after the daemon is ready."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not (named := [child for child in children(pid) if title(child) == name]):
        assert time.monotonic() < deadline_s, f"no {name} came"
        time.sleep(0.01)
    (child,) = named
    return child
