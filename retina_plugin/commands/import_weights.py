"""`retina import`: another library's checkpoint as a `model.pth`."""

from dataclasses import dataclass
from pathlib import Path

from retina_plugin.choices import MAKERS
from retina_plugin.commands.records.import_weights import Import
from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config.catalog import config_path
from retina_plugin.data.labels.text import read_lines
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import save_model
from retina_plugin.modelfile.foreign import public, shapes
from retina_plugin.modelfile.foreign.importing import convert
from retina_plugin.outputs import Outputs


@dataclass(frozen=True)
class Imported:
    """What `import_weights` wrote, and what the source was taken for."""

    path: Path
    classes: list[str]
    origin: str

    def __str__(self) -> str:
        names = ', '.join(self.classes[:8]) + ', ...' * (len(self.classes) > 8)
        return f'Source: {self.origin}\nClasses ({len(self.classes)}): {names}\nWrote {self.path}'


def run(options: Import) -> Imported:
    out, place, classes = Path(options.out), public.locate(options.source), options.classes
    inputs = [place, options.config and config_path(options.config)]
    if isinstance(classes, str):
        inputs.append(classes)
        classes = [line for _, line in read_lines(classes)]
    with Outputs(out.parent, 'import', [out.name], inputs=inputs):
        checkpoint = load_checkpoint(place)
        if 'format_version' in checkpoint:
            raise UserError(
                f'{options.source} was written by retina, so every command takes it as it is.'
            )
        file, origin, doubt = convert(checkpoint, place, classes, options.config, options.made_with)
        if not file.classes:
            raise UserError(
                f'{options.source} holds no class names. Give --classes NAMES.txt, with a line '
                f'for each of its {shapes.output_count(file.state_dict)} outputs.'
            )
        if doubt:
            choices = ''.join(f'\n  {name:21}{how}' for name, how in MAKERS.items())
            raise UserError(f'{doubt} Add --made-with and one of:{choices}')
        try:
            file.state_dict = file.build().state_dict()
        except UserError as error:
            raise UserError(
                f'Could not import {options.source}. {error} The flag is --config.'
            ) from error
        save_model(out, file)
    return Imported(out, file.classes, origin)
