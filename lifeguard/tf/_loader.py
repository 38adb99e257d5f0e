"""Loading a graph and its session. TensorFlow cannot stop that, so the caller is let go."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import c_char_p
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from lifeguard import CallCancelledError, Handle
from lifeguard._loading.heap import Footprint
from lifeguard._loading.load import Load

from . import _damage, _protos
from ._api import INVALID_ARGUMENT, Api, Buffer, TensorFlowError, held, lend


class Graph:
    """A TF_Graph, and its session until that is claimed. It can be deleted at any stage."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.pointer = 0
        self.session = 0
        self.inputs: dict[str, str] | None = None  # a signature's keys, and their tensors
        self.outputs: dict[str, str] | None = None
        self._footprint: Footprint | None = None

    def claim_session(self) -> int:
        session, self.session = self.session, 0
        return session

    def load(self, read: "Read") -> None:
        api = self.api
        self._footprint = Footprint()
        self.pointer = api.TF_NewGraph()
        created, size = api.TF_NewSessionOptions(), 0
        try:
            with held(created, api.TF_DeleteSessionOptions, "TF_SessionOptions") as options:
                size = read(self, options)
        finally:
            self._footprint.settle(size)

    def delete(self) -> None:
        api = self.api
        try:
            if self.session:
                with api.status.checked() as status:
                    api.TF_DeleteSession(self.claim_session(), status)
        finally:
            api.TF_DeleteGraph(self.pointer)
            if self._footprint is not None:
                self._footprint.give_back()


Read: TypeAlias = Callable[[Graph, int], int]  # given session options; returns the bytes it read


@contextlib.contextmanager
def loading(api: Api, name: str, read: Read, owner: Any) -> Iterator[tuple[Handle[Graph], Graph]]:
    """Load a graph, and hold it for the block. Afterwards only a session's need keeps it.

    The leases make the load a call in flight, for the owner's close and for the exit.
    """
    handle = Handle(Graph(api), Graph.delete, name="TF_Graph", owner=owner, destroy_on="off-loop")
    ended = False
    try:
        with handle.lease() as graph:
            Load(name, partial(graph.load, read), lambda: None, handle).result()
            yield handle, graph
        ended = True
    except Exception as error:
        ended = not isinstance(error, CallCancelledError)
        raise
    finally:
        handle.close(wait=ended)


def saved_model(
    folder: bytes, tags: list[bytes], signature: str, graph: Graph, options: int
) -> int:
    api, path = graph.api, Path(os.fsdecode(folder))
    # On TensorFlow's own threads, the variables would go to heaps that close cannot give back.
    here = ctypes.byref(lend(_protos.run_on_this_thread()))
    tag_list = (c_char_p * len(tags))(*tags)
    with held(api.TF_NewBuffer(), api.TF_DeleteBuffer, "TF_Buffer") as meta_graph:
        try:
            with api.status.checked() as status:
                graph.session = api.TF_LoadSessionFromSavedModel(
                    options, here, folder, tag_list, len(tags), graph.pointer, meta_graph, status
                )
        except TensorFlowError as error:
            error._cause = _damage.in_saved_model(path, error)
            raise
        buffer = Buffer.from_address(meta_graph)
        data = ctypes.string_at(buffer.data, buffer.length)
    graph.inputs, graph.outputs = _protos.signature(data, signature)
    size = len(data)
    with contextlib.suppress(OSError):
        size += sum(each.stat().st_size for each in path.glob("variables/*"))
    return size


def graph_def(data: bytes, graph: Graph, options: int) -> int:
    api = graph.api
    created = api.TF_NewImportGraphDefOptions()
    try:
        with (
            held(created, api.TF_DeleteImportGraphDefOptions, "TF_ImportOptions") as defaults,
            api.status.checked() as status,
        ):
            if not data:  # TensorFlow would take a failed download for a graph with no nodes
                raise TensorFlowError(INVALID_ARGUMENT, "Invalid GraphDef")
            api.TF_GraphImportGraphDef(graph.pointer, ctypes.byref(lend(data)), defaults, status)
    except TensorFlowError as error:
        if "Invalid GraphDef" in error.message:
            error._cause = _damage.in_graph_def(data)
        raise
    with api.status.checked() as status:
        graph.session = api.TF_NewSession(graph.pointer, options, status)
    return len(data)
