"""A record of options for each command. They import no large library, so `--help` is quick."""

from retina_plugin.commands.records.analyze import Analyze
from retina_plugin.commands.records.base import Command
from retina_plugin.commands.records.benchmark import Benchmark
from retina_plugin.commands.records.check import Check
from retina_plugin.commands.records.doctor import Doctor
from retina_plugin.commands.records.export import Export
from retina_plugin.commands.records.import_weights import Import
from retina_plugin.commands.records.predict import Predict
from retina_plugin.commands.records.test import Test
from retina_plugin.commands.records.tool import Tool
from retina_plugin.commands.records.train import Train

RECORDS: dict[str, type[Command]] = {
    'check': Check,
    'train': Train,
    'test': Test,
    'predict': Predict,
    'export': Export,
    'import': Import,
    'doctor': Doctor,
    'analyze': Analyze,
    'benchmark': Benchmark,
    'tool': Tool,
}
