"""The worker process: it owns one model and its device, and steps when the loop asks.

It is a process because a hung driver call cannot be interrupted: killing it has to be enough.
"""

import gc
import logging
import os
import select
import socket
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

from modeld.core.errors import ModeldError
from modeld.core.nv12 import Image
from modeld.engines.base import Engine
from modeld.engines.factory import open_engine, warm_up
from modeld.engines.processes import become_child
from modeld.models.reader import read_contract
from modeld.service import channel
from modeld.service.logs import logging_to


class _Server:
    def __init__(self, engine: Engine, mailbox: channel.Mailbox, loop: socket.socket) -> None:
        self._engine, self._mailbox, self._loop = engine, mailbox, loop
        self._images: dict[int, list[Image]] = {}
        self._announced: dict[int, list[Image]] = {}

    def serve(self, requested: int, finished: int) -> None:
        poller = select.poll()
        for descriptor in (requested, self._loop):
            poller.register(descriptor, select.POLLIN)
        while True:
            if poller.poll()[0][0] == requested:
                self._step()
                os.eventfd_read(requested)
                os.eventfd_write(finished, 1)
            elif not self._obey():
                return

    def _step(self) -> None:
        started_ns, mailbox = time.monotonic_ns(), self._mailbox
        main_stream, main_buffer, extra_stream, extra_buffer, skip = channel.REQUEST.unpack(mailbox.request)
        narrow, wide = self._images[main_stream][main_buffer], self._images[extra_stream][extra_buffer]
        if skip:
            self._engine.skip(narrow, wide, mailbox.inputs)
        else:
            mailbox.output[:] = self._engine.step(narrow, wide, mailbox.inputs)
        channel.REPLY.pack_into(mailbox.reply, 0, started_ns, time.monotonic_ns())

    def _obey(self) -> bool:
        message, descriptors = channel.receive(self._loop)
        match message:
            case channel.Map(buffers):
                with closing(replace(buffers, descriptors=descriptors)) as ours:
                    self._announced[ours.stream] = [Image(pixels, ours.layout) for pixels in ours.map()]
            case channel.Attach():
                self._engine.attach([image.pixels for images in self._announced.values() for image in images])
                self._images, self._announced = self._announced, {}
                channel.send(self._loop, message)
            case channel.Reset():
                self._engine.reset()
                channel.send(self._loop, message)
        return message is not None


def _work(loop: socket.socket, requested: int, finished: int) -> None:
    job, _ = channel.receive(loop)
    if not isinstance(job, channel.Load):
        return
    contract = read_contract(job.model, behaviour=job.behaviour, driver=False)
    with closing(open_engine(contract, job.options)) as engine:
        ready = channel.Ready(contract, engine.description, warm_up(engine, contract.view))
        memory = os.memfd_create("modeld_mailbox")
        server = _Server(engine, channel.Mailbox(memory, contract.output_size), loop)
        gc.collect()
        gc.freeze()  # a collection would otherwise walk all that loading left, in the middle of some frame
        channel.send(loop, ready, [memory])
        server.serve(requested, finished)


def main() -> None:
    parent, control, requested, finished = map(int, sys.argv[1:])
    become_child("modeld.worker", parent)
    with socket.socket(fileno=control) as loop, logging_to(logging.StreamHandler()), suppress(BrokenPipeError):
        try:
            _work(loop, requested, finished)
        except (ModeldError, OSError) as error:
            channel.send(loop, channel.Failed(error))
            channel.receive(loop)  # the loop ends this process once it has read why


if __name__ == "__main__":
    main()
