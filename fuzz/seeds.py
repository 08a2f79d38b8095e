"""Writes a starting corpus for each fuzzer, from the project's own samples: python -m fuzz.seeds FOLDER"""

import gzip
import io
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import xprof_frames as xf
from tests import spaces
from tests.answers import test_buffers
from tests.files import test_archives
from tests.formats import test_json_traces, test_riegeli
from tests.hlo import test_hlo
from tools.builder import hlo_proto
from xprof_frames.hlo import programs

EXPRESSIONS = [
    "%a = f32[8] all-reduce(f32[8] %x), channel_id=1, replica_groups={{0,1},{2,3}}, to_apply=%add",
    "%a = f32[8] all-gather(f32[2] %x), replica_groups=[2,4]<=[4,2]T(1,0), dimensions={0}",
    "%a = f32[8] all-to-all(f32[8] %x), replica_groups=mesh['x'=2,'y'=4] {'y':(1)2}",
    "%a = f32[8] all-reduce(f32[8] %x), replica_groups=mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'x'}",
    "%a = (f32[8], f32[8]) collective-permute-start(f32[8] %x), source_target_pairs={{0,1},{1,0}}",
    "%a = (f32[8]{0:S(5)}, f32[8]{0}, u32[]) copy-start(f32[8]{0} %x)",
    "%a = f32[8]{0:T(128)S(5)} dynamic-update-slice(f32[8]{0:S(5)} %x, f32[2]{0} %y, s32[] %i)",
    '%a = f32[8] custom-call(f32[8] %x), custom_call_target="k", output_to_operand_aliasing={{}: (0, {})}',
]
QUERIES = [
    "select a * b * 2 as c, sum(a) over () as d from t where a + 1 > 0.002ns -- it's 5min",
    "select name, sum(distinct a - b) / 1e3 ns, power(max(a), 2) as p from t group by name order by 1",
    "with u as (select a * a * b % 3 as c from t) select c // 2 - -1, [c * 2] as l from u;",
    "select case when a * a * a / b > 1 then a - 1 else -a end as c from t /* a /* b */ c */",
    "select t.*, a::int + 0x1f as c, date '2024-01-01' + interval '1 day' as d from t",
    "name like \u2018%5ms\u2019 and duration_ps * 2 * 3 \u2265 1_000 \u00b5s or \"a\" in (1, $$x$$, e'\\'')",
]


def archive_files():
    members = {
        "a/h.xplane.pb": b"one" * 9,
        "b\\h.trace.json.gz": gzip.compress(bytes(999)),
        "\u00e9" * 60: "a",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name in ("logs.zip", "logs.tar", "logs.tgz"):
            yield test_archives.pack(Path(folder, name), members).read_bytes()
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
            archive.writestr("h.xplane.pb", b"two" * 9)
        yield file.getvalue()
    yield gzip.compress(b"one") + gzip.compress(b"two")


def texts(query):
    return [text.encode() for text in samples.sql(query).to_series().drop_nulls()]


def riegeli_files():
    return [
        test_riegeli.file_of(test_riegeli.chunk([b"one", b"two" * 9], codec)) for codec in test_riegeli.CODECS
    ]


with mock.patch.object(test_riegeli, "highway_hash", lambda _: 0):
    unhashed = riegeli_files()
samples = xf.read([*spaces.SAMPLES, spaces.DATA / "jax_0_12_mlp.xplane.pb.gz"])
corpora = {
    "scanner": [
        *(gzip.decompress(path.read_bytes()) for path in spaces.SAMPLES),
        *map(spaces.random_space, range(30)),
    ],
    "riegeli": [
        test_riegeli.CAPTURE.read_bytes(),
        *riegeli_files(),
        *unhashed,
    ],
    "shapes": texts("select distinct shape from hlo"),
    "op_names": texts("select provenance from ops union select name from events"),
    "json_traces": test_json_traces.SPELLINGS.values(),
    "archives": archive_files(),
    "hlo_protos": [
        test_buffers.program(),
        *map(hlo_proto, (test_hlo.TEXT, test_hlo.EXPRESSIONS)),
        *(each.data for shard in samples._shards for each in programs.programs(shard).values()),
    ],
    "hlo_expressions": [
        *map(str.encode, EXPRESSIONS),
        *texts("select min(expression) from hlo group by opcode"),
    ],
    "sql": map(str.encode, QUERIES),
}
for name, seeds in corpora.items():
    Path(sys.argv[1], name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], name, f"seed{number}").write_bytes(seed)
