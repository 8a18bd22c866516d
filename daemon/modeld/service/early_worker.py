"""The process that `early` starts: it opens the GPU and imports at once, and then becomes an ordinary worker."""

import gc
import socket
import sys

from modeld.engines import head_start

_MAX_DESCRIPTORS = 64


def main(parent: str, line: str, cuda_ordinal: str = "") -> None:
    if cuda_ordinal:
        head_start.begin(int(cuda_ordinal))
    gc.disable()  # imports make no garbage, and looking for some takes a tenth of their time
    from modeld.engines.processes import become_child

    become_child("modeld.spare", int(parent))
    from modeld.service import worker

    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(line)) as loop:
        descriptors = socket.recv_fds(loop, 2, _MAX_DESCRIPTORS)[1]
    if descriptors:
        sys.argv[2:] = map(str, descriptors)
        worker.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
