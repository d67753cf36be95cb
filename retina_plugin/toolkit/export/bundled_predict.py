"""Find objects with the model.onnx beside this file: `python predict.py IMAGES --out OUT`."""

import sys
from pathlib import Path

if __name__ == '__main__':
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder / 'source'))
    from retina_plugin.runtime.standalone import main

    raise SystemExit(main(folder / 'model.onnx'))
