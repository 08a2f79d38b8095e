"""How the backends that run XLA recognize and describe collectives and copies."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import polars as pl

from xprof_frames.backends import offloads
from xprof_frames.backends.base.backend import COLLECTIVE_FACTS, Backend
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.names import OTHER
from xprof_frames.core.shard import Shard
from xprof_frames.support.errors import BadDataError

if TYPE_CHECKING:
    from xprof_frames.hlo.collectives import Collective

_PROGRAM = ["host_key", "program_id"]
_GLOBAL_CORE_ID = 6  # its field in XProf's CoreDetails


class XlaCommunication(Backend):
    """Looks up in the HLO program what an op's own event does not tell."""

    def wrapped(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        from xprof_frames.hlo import collectives, programs
        from xprof_frames.hlo.syntax.module import parse_module_proto

        may_wrap = pl.col("category").is_in(["async-start", "custom fusion"])
        if not (wrappers := definitions.filter(may_wrap)).height:
            return super().wrapped(shard, definitions)
        # Programs go by their digest, so that one is parsed once however many hosts carry it.
        digests = [(*key, each.digest) for key, each in programs.programs(shard).items()]
        wrappers = wrappers.with_columns(layout.planes(shard)["host_key"].gather(wrappers["plane_row"]))
        schema = pl.Schema({"host_key": pl.UInt32, "program_id": pl.UInt64, "digest": pl.Binary})
        wrappers = wrappers.join(pl.DataFrame(digests, schema, orient="row"), on=_PROGRAM)
        data = {each.digest: each.data for each in programs.programs(shard).values() if each.data}
        wrapped: list[tuple[bytes, str, str | None]] = []
        for digest, names in wrappers.group_by("digest").agg(pl.col("name").unique()).rows():
            with contextlib.suppress(BadDataError):  # `diagnostics` reports a corrupt program
                kinds = collectives.wrapped_by(parse_module_proto(data.get(digest, b"")), set(names))
                wrapped += [(digest, *each) for each in kinds.items()]
        schema = pl.Schema({"digest": pl.Binary, "name": pl.String, "wraps": pl.String})
        wrappers = wrappers.join(pl.DataFrame(wrapped, schema, orient="row"), on=["digest", "name"])
        return wrappers.select("op", "wraps").drop_nulls()

    def collective_facts(self, shard: Shard, distinct: pl.DataFrame) -> pl.DataFrame:
        from xprof_frames.hlo import collectives, programs
        from xprof_frames.hlo.syntax import replica_groups

        def facts(host: int, program_id: int | None, name: str, text: str | None, kind: str) -> Collective:
            """Describe a collective from its own text, and parse its program only if that falls short."""
            of_text = collectives.from_text(text or "", kind)
            model = programs.model(shard, host, program_id) if None in of_text else None
            if model is None or name not in model.module.by_name:
                return of_text
            if not (of_program := collectives.from_instruction(model.module.by_name[name], model.module)):
                return of_text
            # A known kind stands: an all-reduce that is fused with a slice is a reduce-scatter.
            return of_program if kind == OTHER else of_program._replace(kind=kind)

        def on_users_mesh(host: int, program_id: int | None, collective: Collective) -> Collective:
            """XLA spells groups as lists, or over a mesh whose axes it makes up."""
            spellings = (
                replica_groups.on_mesh(collective.replica_groups, each)
                for each in programs.meshes(shard, host, program_id)
            )
            return collective._replace(
                replica_groups=next(filter(None, spellings), collective.replica_groups)
            )

        rows = distinct.select(*_PROGRAM, "name", "long_name", "collective").rows()
        described = [on_users_mesh(row[0], row[1], facts(*row)) for row in rows]
        return distinct.hstack(pl.DataFrame(described, COLLECTIVE_FACTS, orient="row"))


def _global_id(details: bytes | None) -> int | None:
    """A core's id within its job, from the serialized `CoreDetails` of its plane."""
    from google.protobuf import empty_pb2, unknown_fields
    from google.protobuf.message import DecodeError

    if details is None:
        return None
    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(details))
    except DecodeError:
        return None
    values = {fields[n].field_number: fields[n].data for n in range(len(fields))}
    number = values.get(_GLOBAL_CORE_ID, 0)  # a zero is not stored
    return number if isinstance(number, int) and number < 2**32 else None


class TpuCommunication(XlaCommunication):
    """What a TPU adds: barriers, ids within the job, and offloads to SparseCores."""

    def wrapped(self, shard: Shard, definitions: pl.DataFrame) -> pl.DataFrame:
        of_programs = super().wrapped(shard, definitions)
        if self.is_helper or not (typed := offloads.typed(shard)).height:
            return of_programs
        typed = typed.filter(offload_type="OFFLOAD_COLLECTIVE")
        offloaded = definitions.join(
            typed, on=["plane_row", "program_id", "name"], how="semi", nulls_equal=True
        )
        return pl.concat([of_programs, offloaded.select("op", wraps=pl.lit(OTHER))]).unique(
            "op", keep="first"
        )

    def barriers(self, shard: Shard) -> pl.DataFrame:
        lines = (pl.col("line") == "XLA TraceMe") & (pl.col("core_type") == self.core_type)
        rows = shard.space.rows_of(layout.lines_where(shard, lines))
        return event_data.spans(shard, event_data.named(shard, rows, "barrier-cores"))

    def global_ids(self, shard: Shard) -> pl.DataFrame:
        planes = self.planes(shard)
        rows = planes["plane_row"].to_numpy()
        details = stat_columns.column(shard.space.plane_stats, "core_details", rows, pl.Binary)
        return planes.select("plane_row", global_id=pl.Series(map(_global_id, details), dtype=pl.Int64))
