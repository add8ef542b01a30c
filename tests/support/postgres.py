"""A PostgreSQL server and a PgBouncer of our own, on loopback, in a temporary folder."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

PASSWORD = "correct-horse"
_PATIENCE = 60


def program(name: str) -> str:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    path = os.pathsep.join(map(str, [os.environ.get("PATH", ""), *debian, "/usr/sbin"]))
    if (found := shutil.which(name, path=path)) is None:
        raise FileNotFoundError(f"{name} is not installed; on Debian: apt-get install postgresql pgbouncer")
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _identity() -> dict[str, Any]:
    """Neither program runs as root."""
    if os.geteuid() != 0:
        return {}
    user = pwd.getpwnam("postgres")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


class Service:
    command: list[str]

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.log, self.port = folder, folder / f"{name}.log", free_port()

    def url(self, database: str = "postgres", *, user: str = "amends", password: str = PASSWORD, **query: str) -> str:
        parameters = "&".join(f"{key}={value}" for key, value in query.items())
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}{'?' if query else ''}{parameters}"

    def connect(self, database: str = "postgres") -> psycopg.Connection[Any]:
        return psycopg.connect(self.url(database), autocommit=True, prepare_threshold=None, client_encoding="UTF8")

    def execute(self, query: str, values: Any = None, *, database: str = "postgres") -> list[Any]:
        with self.connect(database) as connection:
            cursor = connection.execute(query, values)
            return [] if cursor.description is None else cursor.fetchall()

    def start(self) -> None:
        with self.log.open("a") as log:
            self._process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log, **_identity())
        give_up_at = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < give_up_at:
            with suppress(psycopg.OperationalError):
                self.execute("SELECT 1")
                return
            time.sleep(0.05)
        self._process.kill()
        raise RuntimeError(f"{self.command[0]} did not start:\n{self.log.read_text()}")

    def stop(self, how: signal.Signals = signal.SIGQUIT) -> None:
        """To PostgreSQL, SIGQUIT is a crash, and SIGINT an orderly shutdown."""
        self._process.send_signal(how)
        self._process.wait(_PATIENCE)


@contextmanager
def postgres(parent: Path | None = None, **settings: object) -> Iterator[Service]:
    """A running server with those settings. The user `amends` is its superuser."""
    initdb, identity = Path(program("initdb")).resolve(), _identity()
    with tempfile.TemporaryDirectory(prefix="amends-postgres-", dir=parent) as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        for path in (folder, folder / "password") if identity else ():
            os.chown(path, identity["user"], identity["group"])
        # md5 checks the password in a tenth of the time that SCRAM takes, and tests connect thousands of times.
        options = "-D data -U amends --pwfile password -A md5 -E UTF8 --locale C --no-sync"
        made = subprocess.run([initdb, *options.split()], cwd=folder, capture_output=True, text=True, **identity)
        if made.returncode:
            raise RuntimeError(f"initdb failed:\n{made.stderr}")
        server = Service(folder, "postgres")
        settings = {"listen_addresses": "127.0.0.1", "port": server.port, "unix_socket_directories": "", **settings}
        server.command = [str(initdb.with_name("postgres")), "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def standby_of(primary: Service) -> Iterator[Service]:
    """A hot standby that streams from `primary`."""
    standby = Service(primary.folder, "standby")
    backup = [program("pg_basebackup"), "-d", primary.url(), "-D", "standby", "-R", "--checkpoint=fast", "--no-sync"]
    subprocess.run(backup, cwd=primary.folder, check=True, **_identity())
    standby.command = [*primary.command, "-D", "standby", f"--port={standby.port}"]  # the last of each counts
    standby.start()
    try:
        yield standby
    finally:
        standby.stop()


@contextmanager
def pgbouncer(server: Service) -> Iterator[Service]:
    """Transaction pooling at its harshest: two server connections, taken in turn and wiped after each transaction."""
    bouncer = Service(server.folder, "pgbouncer")
    users, settings = server.folder / "users.txt", server.folder / "pgbouncer.ini"
    users.write_text(f'"amends" "{PASSWORD}"\n')
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {bouncer.port}\nunix_socket_dir =\n"
        f"auth_type = md5\nauth_file = {users}\nmax_client_conn = 500\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\nserver_reset_query_always = 1\n"
    )
    for path in (users, settings):
        path.chmod(0o644)
    bouncer.command = [program("pgbouncer"), str(settings)]
    bouncer.start()
    try:
        yield bouncer
    finally:
        bouncer.stop(signal.SIGKILL)
