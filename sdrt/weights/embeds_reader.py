"""Reading id_embeds.bin, in which stable-diffusion.cpp's script leaves the embeddings of faces for PhotoMaker."""

import struct

from sdrt.graph.dtypes import F32
from sdrt.weights.mapped import Entry, MappedFile, TensorFile

_NAME = "id_embeds"
MAGIC = struct.pack("<3I", 4, len(_NAME), F32.ggml)  # the count of its axes, the length of its name, and its type
_AXES = struct.Struct("<4I")  # innermost first; the name and the values follow


def read_embeds(file: MappedFile) -> TensorFile:
    start = len(MAGIC) + _AXES.size + len(_NAME)
    file.require(start)
    width, rows, _, _ = _AXES.unpack_from(file.data, len(MAGIC))
    return TensorFile(file.path, _NAME, {}, file.weights([Entry(_NAME, (rows, width), F32, start)]))
