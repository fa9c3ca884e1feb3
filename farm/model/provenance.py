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

    @classmethod
    def of_checkpoint(cls, source: Source) -> "Provenance":
        """Before it is read."""
        files = {} if source.on_hub else {file: source.stamp(source.data_file(file)) for file in source.files}
        return cls(name=source.lasting_name, files=files, is_settled=all(map(Stamp.settle, files.values())))

    def holds_for(self, model: Source | str) -> bool:
        """`model` is a name if it would have to be fetched."""
        try:
            if isinstance(model, str):
                is_same = self.is_settled and self.name == Source.lasting_name_of(model)
                return is_same and all(stamp.is_current() for stamp in self.files.values())
            files = ((model.data_file(at) if at else model.path, stamp) for at, stamp in self.files.items())
            is_same = self.is_settled and self.name == model.lasting_name
            is_same &= bool(model.on_hub) or self.files.keys() >= set(model.files)
            return is_same and all(Stamp.of_model(path) == stamp for path, stamp in files)
        except (FarmError, OSError):  # Reading the model will meet it again, and say where.
            return False
