"""The files and folders that `retina predict` writes."""

from retina_plugin.outputs import PREDICTIONS

JSON_FILE = PREDICTIONS
CSV_FILE = 'predictions.csv'
COCO_FILE = 'pseudo_labels.json'
COUNTS_FILE = 'counts.csv'
GEOJSON_FILE = 'predictions.geojson'
RANKING_FILE = 'uncertainty.csv'
TRACKS_FILE = 'tracks.csv'
DRAWN = 'drawn'
CROPS = 'crops'
LABELS = 'labels'

# A job's own, until it has finished.
TILES = 'tiles'
LABEL_IMAGES = 'label_images'
