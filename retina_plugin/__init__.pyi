from . import data as data
from . import engine as engine
from . import evaluation as evaluation
from . import modelfile as modelfile
from . import models as models
from .commands.calls import analyze as analyze
from .commands.calls import benchmark as benchmark
from .commands.calls import check as check
from .commands.calls import doctor as doctor
from .commands.calls import evaluate as evaluate
from .commands.calls import export as export
from .commands.calls import import_weights as import_weights
from .commands.calls import save_predictions as save_predictions
from .commands.calls import tool as tool
from .commands.calls import train as train
from .config.catalog import config_path as config_path
from .errors import UserError as UserError
from .toolkit.predict.detections import Detections as Detections
from .toolkit.predict.detector import Detector as Detector

__version__: str
