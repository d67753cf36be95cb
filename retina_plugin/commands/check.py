"""`retina check`: what is wrong with a data set, as text, JSON, a page or a picture."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path

from retina_plugin.commands.records.check import Check
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.train import build_config
from retina_plugin.config.catalog import config_path
from retina_plugin.config.options import Data
from retina_plugin.data.labels.findings import Finding
from retina_plugin.data.labels.loading import DataSet, load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.outputs import Outputs
from retina_plugin.toolkit.check.checkup import Checkup, check_data
from retina_plugin.toolkit.reports.check_page import PAGE, write_report
from retina_plugin.toolkit.reports.sheet import SUFFIXES, write_sheet


def run(options: Check) -> Checkup:
    if not options.data:
        raise UserError('Give the data to check: a folder, an annotation file or demo.')
    folder, sheet = (Path(path) if path else None for path in (options.report, options.sheet))
    if sheet and sheet.suffix.lower() not in SUFFIXES:
        endings = ' or '.join(SUFFIXES)
        raise UserError(f'--sheet names a picture, so {sheet} must end in {endings}.')
    shared = options.given(Train)
    cfg = build_config(Train(**{key: shared[key] for key in shared.keys() - Data.options()}))
    loaded = load_data(options.data, **options.given(DataOptions))
    with ExitStack() as stack:
        for path in filter(None, (folder and folder / PAGE, sheet)):
            inputs = _inputs(loaded, options.config)
            stack.enter_context(Outputs(path.parent, 'check', [path.name], inputs=inputs))
        checkup = check_data(loaded, cfg, options.config, options.sample)
        if folder:
            checkup = replace(checkup, report=write_report(checkup, folder))
        if sheet and checkup.can_train:
            loaded.logged.add('train')  # The checkup has its findings.
            checkup = replace(checkup, sheet=write_sheet(build_config(Train(**shared)), sheet))
    return checkup


def main(options: Check) -> int:
    try:
        with redirect_stdout(sys.stderr):  # Whatever a config or a library prints is not ours.
            checkup = options.call()
    except UserError as error:
        if options.json:
            refusal = Finding('refused', None, 1, [str(error)]).as_dict()
            nothing: dict = dict(format=options.format, classes=[], splits={})
            nothing.update(sizes=None, anchors=None)
            print(json.dumps({**nothing, 'findings': [refusal], 'can_train': False}, indent=2))
        raise
    print(json.dumps(checkup.as_dict(), indent=2) if options.json else checkup)
    for path in filter(None, (checkup.report, checkup.sheet)):
        print(f'Wrote {path}', file=sys.stderr if options.json else sys.stdout)
    return 0 if checkup.can_train else 1


def _inputs(data: DataSet, config: str) -> Iterator[str]:
    yield config_path(config)
    for split in data.given.values():
        yield from (*split.images.path, *set(split.images.source))
