# A second round for a model of retinanet_dinov2_fpn_focal, which is given as --load-from.
# The model then predicts from three views of each image.
_base_ = './retinanet_dinov2_fpn_focal.py'

model = dict(type='MultiViewRetinaNet', mirrored_zooms=(0.8, 1.25))
auto_epochs = dict(validations=1)  # Each takes three times as long as one view's.
