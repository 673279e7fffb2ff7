"""Which network interface Gloo uses.

Left alone, it binds to whatever address the host's name has, which on Debian and in many
containers is loopback. Ranks on other nodes then cannot connect.
"""

import ipaddress
import os
import socket

import psutil
from torch.distributed import Store

VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: Store, store_host: str, rank: int, world_size: int) -> None:
    """Use the interface that reaches the store, unless the user named one. Every rank calls it."""
    address = _address_towards(store_host)
    store.set(f"address/{rank}", address)
    if not address:  # The store is on this node, so face a rank that is not.
        theirs = store.multi_get([f"address/{other}" for other in range(world_size)])
        address = next((_address_towards(each.decode()) for each in theirs if each), "")
    for name, entries in psutil.net_if_addrs().items():
        if address and any(entry.address == address for entry in entries):
            os.environ.setdefault(VARIABLE, name)


def _address_towards(host: str) -> str:
    """This node's address on the route to `host`, or "" for loopback. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address
