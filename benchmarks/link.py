"""Run a command as two ranks in two network namespaces, joined by a link of limited rate.

Needs root and iproute2.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack


def run(*words: object) -> None:
    subprocess.run(" ".join(map(str, words)).split(), check=True)


def limit(megabits: int, node: str | None = None) -> None:
    """0 lifts the limit. The bucket holds a millisecond of traffic, or a few packets."""
    bucket = f"tbf rate {megabits}mbit burst {max(125 * megabits, 8000)} latency 100ms"
    tc = f"tc -n {node}" if node else "tc"
    run(tc, "qdisc replace dev link0 root", bucket if megabits else "pfifo limit 10000")


def launch(command: Sequence[str], megabits: int = 0) -> None:
    nodes = [f"codistill-{os.getpid()}-{n}" for n in range(2)]
    with ExitStack() as stack:
        for node in nodes:
            run("ip netns add", node)
            stack.callback(run, "ip netns delete", node)
        run(f"ip link add link0 netns {nodes[0]} type veth peer name link0 netns {nodes[1]}")
        ranks = []
        for rank, node in enumerate(nodes):
            run(f"ip -n {node} address add 10.77.0.{rank + 1}/24 dev link0")
            for device in ("link0", "lo"):
                run(f"ip -n {node} link set {device} up")
            limit(megabits, node)
            meeting = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
            env = os.environ | meeting | {"RANK": str(rank)}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", node, *command], env=env))
            stack.callback(ranks[-1].kill)
        sys.exit(max(abs(rank.wait()) for rank in ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabits", type=int, help="a second, in each direction")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    launch(options.command, options.megabits)


if __name__ == "__main__":
    main()
