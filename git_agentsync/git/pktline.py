"""Git's packet framing, as the long-running filter protocol uses it."""

from typing import BinaryIO

from git_agentsync.errors import Damaged

_MAX_DATA = 65516
_HINT = "this command is meant to be started by git"


def read_packets(stream: BinaryIO) -> list[bytes]:
    """Return the packets up to the next flush. Raises EOFError if the stream ends before the first."""
    packets: list[bytes] = []
    while (header := stream.read(4)) != b"0000":
        if not header and not packets:
            raise EOFError
        if (
            len(header) < 4
            or header.strip(b"0123456789abcdefABCDEF")
            or not 4 <= (size := int(header, 16)) <= _MAX_DATA + 4
        ):
            raise Damaged("git sent a malformed packet", _HINT)
        packets.append(stream.read(size - 4))
        if len(packets[-1]) != size - 4:
            raise Damaged("git stopped in the middle of a packet", _HINT)
    return packets


def read_fields(stream: BinaryIO) -> dict[bytes, bytes]:
    return dict(packet.removesuffix(b"\n").partition(b"=")[::2] for packet in read_packets(stream))


def write_packets(stream: BinaryIO, *messages: bytes) -> None:
    """Write each message in as many packets as it needs, then a flush."""
    for message in messages:
        view = memoryview(message)
        for start in range(0, len(view), _MAX_DATA):
            chunk = view[start : start + _MAX_DATA]
            stream.write(b"%04x" % (len(chunk) + 4))
            stream.write(chunk)
    stream.write(b"0000")
