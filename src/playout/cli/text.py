"""The commands for language models."""

import logging
from typing import TYPE_CHECKING

from playout.cli.command import Command, TableOptions
from playout.cli.printing import print_samples
from playout.domains.text import TextSampleConfig

if TYPE_CHECKING:
    from playout.engine.play import Player

log = logging.getLogger(__name__)


def _sample(config: TextSampleConfig, options: TableOptions) -> None:
    from playout.domains.text.sampling import make_player

    def start() -> "Player":
        player = make_player(config, show_progress=True)
        log.info(
            "%s", ", ".join(f"{key} {value}" for key, value in vars(config).items() if value is not None)
        )
        return player

    print_samples(start, config.prompts, options.out, options.json)


COMMANDS = {
    "text sample": Command("continue prompts with a language model", TextSampleConfig, TableOptions, _sample),
}
