"""Holds back each packet that a namespace sends to its peer, where the kernel has no `tc netem`.

python -m benchmarks.relay DEVICE PEER SECONDS      inside the namespace; it ends when its input is closed
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import deque

_TUNNEL = "held0"
# From linux/if_tun.h: make a device that hands over bare IP packets.
_TUNSETIFF, _BARE_IP = 0x400454CA, 0x1001


def main(device, peer, seconds):
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", _TUNNEL.encode(), _BARE_IP))
    out = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    out.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    # The device and its route go away with this process.
    subprocess.run(["ip", "link", "set", _TUNNEL, "mtu", "9000", "txqueuelen", "10000", "up"], check=True)
    subprocess.run(["ip", "route", "add", peer, "dev", _TUNNEL], check=True)
    print("ready", flush=True)
    held = deque()
    while True:
        readable, _, _ = select.select([tunnel, 0], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)
        if 0 in readable:
            return
        if readable and (packet := os.read(tunnel, 2**16))[0] >> 4 == 4:  # The kernel also greets routers, over IPv6.
            held.append((time.monotonic() + float(seconds), packet))
        while held and held[0][0] <= time.monotonic():
            out.sendto(held.popleft()[1], (peer, 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
