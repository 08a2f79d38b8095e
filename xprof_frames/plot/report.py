"""One HTML page about a profile."""

from xprof_frames.core.host import by_run
from xprof_frames.files.locations import PathLike
from xprof_frames.plot import report_of_run, report_of_runs
from xprof_frames.profile import Profile


def report(profile: Profile, baseline: Profile | None = None, source_root: PathLike | None = None) -> str:
    """The page on one run, with its diff against a baseline if one is given, or else the page on several."""
    if baseline or len(by_run(profile._hosts)) == 1:
        return report_of_run.report(profile, baseline, source_root)
    return report_of_runs.report(profile)
