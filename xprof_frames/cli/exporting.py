"""The subcommand `export`."""

from argparse import Namespace

from xprof_frames import api
from xprof_frames.cli import output
from xprof_frames.cli.opening import open_profile
from xprof_frames.files import suffixes
from xprof_frames.profile import Profile
from xprof_frames.support.errors import UsageError

_DB_FORMATS = ("binary", "text", "json")


def _format_of(path: str | None) -> str:
    named = suffixes.formats_named(path)[:1]
    if named == ("gzipped xspace",):
        return "xspace"
    return next(
        (each for each in named if each in (*_DB_FORMATS, "xspace", "perfetto")), "binary" if path else "text"
    )


def _edited(profile: Profile, options: Namespace) -> Profile:
    if options.instructions:
        profile = profile.with_instructions()
    if options.anonymize or options.replace_path:
        profile = profile.anonymize(dict(options.replace_path))
    if options.merge:
        profile = api.merge(profile)
    return profile.aggregate() if options.aggregate else profile


def _write_db(profile: Profile, kind: str, options: Namespace) -> None:
    from google.protobuf import json_format, text_format

    db = profile.op_metrics_db(
        options.side, complete=options.complete, estimate_costs=not options.no_estimates
    )
    if kind == "text":
        output.emit_text(text_format.MessageToString(db, as_utf8=False), options.output)
    elif kind == "json":
        output.emit_text(json_format.MessageToJson(db) + "\n", options.output)
    else:
        output.emit_bytes(db.SerializeToString(), options.output)
    if options.output and not options.format:
        output.note(f"wrote {options.output}, an OpMetricsDb as {kind}; --format chooses otherwise")
    if len(db.metrics_db) < 2:  # One entry is the idle time.
        output.note(f"{'the profile has' if options.complete else 'XProf counts'} no ops on this side")


def _write_files(profile: Profile, kind: str, options: Namespace) -> None:
    if kind == "xspace":
        files = profile.write_xspace(
            options.output, compress=options.gzip or None, overwrite=options.overwrite
        )
    elif kind == "perfetto":
        files = [profile.write_perfetto(options.output, overwrite=options.overwrite)]
    else:
        files = profile.write_hlo(options.output)
    output.note(f"wrote {', '.join(files)}" if files else "the profile has no HLO protos")


def export(options: Namespace) -> None:
    kind = options.format or _format_of(options.output)
    if kind not in _DB_FORMATS and not options.output:
        raise UsageError(f"--format {kind} needs --output")
    if options.gzip and kind != "xspace":
        raise UsageError(f"--gzip compresses only XSpace files, and the format is {kind}")
    if kind != "xspace":
        suffixes.check(options.output, kind)
    profile = _edited(open_profile(options, options.operands), options)
    if kind in _DB_FORMATS:
        _write_db(profile, kind, options)
    else:
        _write_files(profile, kind, options)
