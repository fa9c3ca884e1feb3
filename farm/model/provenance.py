"""Which version of a model was read, in a form that can be tested later without reading it again."""

from farm.model.source import Source
from farm.model.stamp import Stamp
from farm_runtime.errors import FarmError
from farm_runtime.records import Record


class Provenance(Record):
    name: str
    """Its source's `lasting_name`."""
    files: dict[str, Stamp] = {}
    """By their locations in the model, whose own is empty. There are none if the name alone fixes the version."""
    is_settled: bool = True
    """Whether any later change to those files will show in their stamps."""

    def holds_for(self, model: Source | str) -> bool:
        """`model` is a name if it would have to be fetched."""
        try:
            if isinstance(model, str):
                is_same = self.is_settled and self.name == Source.lasting_name_of(model)
                return is_same and all(stamp.is_current() for stamp in self.files.values())
            files = ((model.data_file(at) if at else model.path, stamp) for at, stamp in self.files.items())
            is_same = self.is_settled and self.name == model.lasting_name
            return is_same and all(Stamp.of_model(path) == stamp for path, stamp in files)
        except (FarmError, OSError):  # Reading the model will meet it again, and say where.
            return False
