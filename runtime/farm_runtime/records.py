"""The base of everything that is sent to a worker or stored in the cache."""

from typing import Self

import msgpack
from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, typed data with a msgpack form."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb(self.model_dump())
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls.model_validate(msgpack.unpackb(packed, strict_map_key=False))
