"""Drives xdpd from Python. docs/api.md shows how to generate the package `xdpd.v1`."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc
from xdpd.v1 import policy_pb2 as policy
from xdpd.v1 import xdpd_pb2 as api
from xdpd.v1.xdpd_pb2_grpc import XdpdStub

TIMEOUT_SECONDS = 30
LOAD_TIMEOUT_SECONDS = 600
# Keeps a message well below the daemon's limit of 4 MiB.
ENTRIES_PER_MESSAGE = 10_000


def connect_locally(socket: Path) -> grpc.Channel:
    # Some versions of grpcio send the path as the authority, which HTTP/2 does not allow.
    return grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")])


def connect_remotely(server: str, ca: Path, cert: Path, key: Path) -> grpc.Channel:
    credentials = grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), cert.read_bytes())
    return grpc.secure_channel(server, credentials)


def show_status(xdpd: XdpdStub) -> None:
    status = xdpd.GetStatus(api.GetStatusRequest(), timeout=TIMEOUT_SECONDS)
    print(f"xdpd {status.version} at revision {status.revision}")
    for interface in status.interfaces:
        print(f"{interface.name}: {interface.mode if interface.attached else 'not attached'}")
    for problem in status.problems:
        print(f"problem: {problem}")


def watch(xdpd: XdpdStub, count: int) -> None:
    """Reads a stream from the daemon."""
    for stats in itertools.islice(xdpd.WatchStats(api.WatchStatsRequest()), count):
        for interface in stats.interfaces:
            print(f"{interface.name}: {interface.packets['drop']} dropped", flush=True)


def ban(xdpd: XdpdStub, prefixes: list[str], ttl_seconds: int) -> api.ChangeResult:
    request = api.AddEntriesRequest(set="block", entries=prefixes, ttl_seconds=ttl_seconds)
    return xdpd.AddEntries(request, timeout=TIMEOUT_SECONDS)


def load(xdpd: XdpdStub, name: str, entries: list[str]) -> api.ChangeResult:
    """Streams a list, which replaces the set's runtime entries only if all of it arrives."""

    def messages() -> Iterator[api.LoadSetRequest]:
        yield api.LoadSetRequest(set=name, expected_entries=len(entries))
        for start in range(0, len(entries), ENTRIES_PER_MESSAGE):
            yield api.LoadSetRequest(entries=entries[start : start + ENTRIES_PER_MESSAGE])

    return xdpd.LoadSet(messages(), timeout=LOAD_TIMEOUT_SECONDS)


def replace_rule(xdpd: XdpdStub, name: str, sources: list[str]) -> api.ChangeResult:
    """Swaps a rule in one step, unless someone else changes the policy meanwhile."""
    revision = xdpd.GetStatus(api.GetStatusRequest(), timeout=TIMEOUT_SECONDS).revision
    rule = policy.Rule(name=name, src=sources, action="drop")
    changes = [
        api.Change(delete_rule=api.DeleteRuleRequest(name=name)),
        api.Change(add_rule=api.AddRuleRequest(rule=rule)),
    ]
    request = api.ApplyRequest(changes=changes, expected_revision=revision)
    return xdpd.Apply(request, timeout=TIMEOUT_SECONDS)


def report(result: api.ChangeResult) -> None:
    outcome = "changed" if result.changed else "unchanged"
    print(f"{outcome}: revision {result.revision}, {result.entries} entries")
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", type=Path, default=Path("/run/xdpd/xdpd.sock"))
    parser.add_argument("--server", metavar="HOST:PORT")
    parser.add_argument("--tls", type=Path, nargs=3, metavar=("CA", "CERT", "KEY"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="show the interfaces and problems")
    command = commands.add_parser("watch", help="show the drops every second")
    command.add_argument("--count", type=int, default=10)
    command = commands.add_parser("ban", help="block addresses or prefixes")
    command.add_argument("prefixes", nargs="+")
    command.add_argument("--ttl", type=int, default=0, metavar="SECONDS")
    command = commands.add_parser("load", help="replace a set with a file of one entry a line")
    command.add_argument("set")
    command.add_argument("file", type=Path)
    command = commands.add_parser("replace-rule", help="make a rule drop these sources")
    command.add_argument("name")
    command.add_argument("sources", nargs="+")
    arguments = parser.parse_args()
    if bool(arguments.server) != bool(arguments.tls):
        parser.error("--server and --tls go together")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    if arguments.server:
        channel = connect_remotely(arguments.server, *arguments.tls)
    else:
        channel = connect_locally(arguments.socket)
    with channel:
        xdpd = XdpdStub(channel)
        match arguments.command:
            case "status":
                show_status(xdpd)
            case "watch":
                watch(xdpd, arguments.count)
            case "ban":
                report(ban(xdpd, arguments.prefixes, arguments.ttl))
            case "load":
                report(load(xdpd, arguments.set, arguments.file.read_text().split()))
            case "replace-rule":
                report(replace_rule(xdpd, arguments.name, arguments.sources))


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
    except OSError as error:
        sys.exit(str(error))
