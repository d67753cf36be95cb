"""`retina doctor`: testing this machine."""

import sys

from mmengine import Config, MMLogger

from retina_plugin.benchmarking.doctor.diagnosis import Diagnosis
from retina_plugin.benchmarking.doctor.examining import diagnose
from retina_plugin.choices import DEFAULT_CONFIG
from retina_plugin.commands.records.doctor import Doctor
from retina_plugin.commands.records.train import Train
from retina_plugin.config.catalog import load_config
from retina_plugin.config.training import fit_to_device

MAIN_CONFIG = 'retinanet_r50_fpn_focal'
STOCK_CONFIG = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'


def run(options: Doctor) -> Diagnosis:
    print('Testing each device. This takes a minute or two.', file=sys.stderr)
    MMLogger.get_current_instance().setLevel('ERROR')  # Or it lists every weight.
    return diagnose(
        _as_trained(MAIN_CONFIG), _as_trained(DEFAULT_CONFIG), load_config(STOCK_CONFIG)
    )


def main(options: Doctor) -> int:
    diagnosis = options.call()
    print(diagnosis.as_json() if options.json else diagnosis)
    return 0 if diagnosis.ok else 1


def _as_trained(name: str) -> Config:
    """With what `train` leaves to a card, and with nothing read from any data set."""
    return fit_to_device(load_config(name), Train())
