"""`retina doctor`: testing this machine."""

import sys

from mmengine import MMLogger

from retina_plugin.benchmarking.doctor.diagnosis import Diagnosis, diagnose
from retina_plugin.commands.records.doctor import Doctor


def run(options: Doctor) -> Diagnosis:
    print('Testing each device. This takes about a minute.', file=sys.stderr)
    MMLogger.get_current_instance().setLevel('ERROR')  # Or it lists every weight.
    return diagnose()


def main(options: Doctor) -> int:
    diagnosis = options.call()
    print(diagnosis.as_json() if options.json else diagnosis)
    return 0 if diagnosis.ok else 1
