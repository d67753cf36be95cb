"""The names that options choose among. Help lists them without importing what each stands for."""

DEFAULT_CONFIG = 'retinanet_dinov2_fpn_focal_one_pass'
FAST_CONFIG = 'retinanet_efficientnet_fpn_focal'
ACCURATE_CONFIG = 'retinanet_dinov2_base_fpn_focal'
# The recipes for photographs, by the word that commands take in place of a config's name.
RECIPES = {'default': DEFAULT_CONFIG, 'fast': FAST_CONFIG, 'accurate': ACCURATE_CONFIG}

# The other configs for photographs.
RESNET_PHOTO_CONFIG = 'retinanet_r18_fpn_focal_photo'
WINDOWS_CONFIG = 'retinanet_dinov2_fpn_focal'
PLUS_CONFIG = 'retinanet_dinov2_fpn_focal_plus'
LITE_CONFIG = 'retinanet_dinov2_fpn_focal_lite'

AUGMENTS = ('none', 'photo', 'aerial')

# Each is a module in toolkit/labelling/writers/.
LABEL_FORMATS = ('yolo', 'coco', 'voc', 'cvat', 'label-studio')

# The RetinaNets that others published, by short name. modelfile/foreign/public.py locates them.
PUBLIC_MODELS = (
    'torchvision-v1',
    'torchvision-v2',
    'deepforest',
    'mmdet-r18',
    'mmdet-r50',
    'mmdet-r101',
)

# The ways to build a torchvision RetinaNet that its weights can't tell apart.
MAKERS = {
    'torchvision-coco': 'retinanet_resnet50_fpn(weights=COCO_V1), even with a new head',
    'torchvision-imagenet': 'retinanet_resnet50_fpn(num_classes=N), with no weights named',
    'deepforest-1': 'DeepForest 1, or DeepForest 2 with model.name set to None',
    'deepforest-2': 'DeepForest 2, starting from a published model as it does by default',
}
