"""What each fusion of a program holds, read without indexing the rest of the program."""

from xprof_frames.hlo.syntax.module import Instruction, Outline
from xprof_frames.support.errors import BadDataError


class Fusions(Outline):
    """A program whose fusions are read one by one, on request."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._body_ids = {
            each.name: called[0]
            for computation in self.computation_by_id.values()
            for each in computation.proto.instructions[:]
            if each.opcode == "fusion" and (called := each.called_computation_ids)
        }

    def members(self, name: str) -> list[Instruction]:
        """The instructions in the fusion of this name. A corrupt fusion, or any other name, has none."""
        if name not in self._body_ids or not (body := self.computation_by_id.get(self._body_ids[name])):
            return []
        try:
            return self.read(body)[0]
        except BadDataError:  # the diagnostics tell of it
            return []
