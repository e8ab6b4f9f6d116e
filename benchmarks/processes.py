"""What Linux says of a server's processes."""

import re
import socket
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def figure(pid, name, file="status"):
    """Sizes are in KiB."""
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


def peak_mib(pid):
    """Each worker's peak resident size, and the pages that their supervisor shares with none."""
    if not (workers := children(pid)):
        return figure(pid, "VmHWM") / 1024
    own = sum(figure(pid, f"Private_{kind}", "smaps_rollup") for kind in ("Clean", "Dirty"))
    return (own + sum(figure(worker, "VmHWM") for worker in workers)) / 1024


def open_files(pid):
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            files.append(str(link.readlink()))
        except FileNotFoundError:
            continue
    return files


def callers(pid):
    """The ports of the connections that the process holds."""
    inodes = {name[len("socket:[") : -1] for name in open_files(pid)}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {int(row[2].partition(":")[2], 16) for row in rows if row[9] in inodes} - {0}
