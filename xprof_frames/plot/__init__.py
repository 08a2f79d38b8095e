"""Charts: each a function from an answer to an Altair chart. Needs the extra `plot`.

Save one with `chart.save("ops.png")` or `.svg`; neither needs a network.

>>> chart = xf.plot.top(xf.example().op_metrics())
>>> chart.save(str(folder / "ops.svg"))
"""

from xprof_frames.plot.budget_chart import budget
from xprof_frames.plot.op_charts import icicle, roofline, top
from xprof_frames.plot.run_charts import diff, trend
from xprof_frames.plot.time_charts import memory, steps, timeline

__all__ = ["budget", "diff", "icicle", "memory", "roofline", "steps", "timeline", "top", "trend"]
