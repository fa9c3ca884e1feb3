"""A target with nothing left to look up, so that it means the same on every machine."""

from farm_runtime.records import Record


class Target(Record):
    name: str
    """Its listed spelling. A label only: it is in no key."""
    driver: str
    """The IREE runtime driver that runs the code: local-task, cuda, hip or vulkan."""
    flags: tuple[str, ...]
    """The compiler flags that choose the device. They never hold the word "host"."""
    architecture: str = ""
    """For a CPU: x86_64, aarch64 and so on."""
    cpu: str = ""
    features: tuple[str, ...] = ()
    """The CPU features that the code may use, by LLVM's names."""

    @property
    def is_cpu(self) -> bool:
        return self.driver == "local-task"
