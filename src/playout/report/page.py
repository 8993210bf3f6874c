"""One self-contained page: the result, the learning curve, a few episodes and the settings."""

from collections.abc import Sequence
from html import escape

from playout.engine.metrics import read_metrics
from playout.runtime.files import write_text
from playout.runtime.folder import RunFolder
from playout.runtime.text import read_text

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
.result { font-size: 1.2rem; font-weight: 600; margin-bottom: 0 }
.episodes { display: flex; flex-wrap: wrap; gap: .5rem }
pre { font-size: 13px; background: #f6f8fa; padding: .75rem; margin: 0; overflow-x: auto;
      white-space: pre-wrap; overflow-wrap: anywhere }
svg { width: 100%; height: auto }
"""


def write_report(folder: RunFolder, result: str, episodes: Sequence[str]) -> None:
    from playout.report.curves import learning_curve  # matplotlib is slow to import

    manifest = folder.read()
    title = escape(f"Playout: {folder.path.resolve().name}")
    headline, _, details = map(escape, result.partition("\n"))
    selected = manifest["selected"]["step"]
    write_text(
        folder.report,
        f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p class="result">Held out: {headline}</p>
<pre>{details}</pre>
<p>The weights are those of update {selected:d} of {manifest["step"]:d}. None did better on the dev data.</p>
<h2>Learning</h2>
{learning_curve(read_metrics(folder), selected)}
{"<h2>Examples</h2>" if episodes else ""}
<div class="episodes">{"".join(f"<pre>{escape(episode)}</pre>" for episode in episodes)}</div>
<h2>Settings</h2>
<pre>{escape(read_text(folder.config))}</pre>
</html>
""",
    )
