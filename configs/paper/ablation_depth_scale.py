# Table 1e: backbone depth, and the images' shorter side.
_base_ = './retinanet_r50_fpn_paper.py'

sweep = {
    f'R{depth}, {shorter} px': {
        'model.backbone.depth': depth,
        'model.backbone.init_cfg.checkpoint': f'open-mmlab://detectron2/resnet{depth}_caffe',
        'image_size': round(shorter * 1000 / 600),  # The longer side, as for --image-size.
    }
    for depth in (50, 101)
    for shorter in (400, 500, 600, 700, 800)
}
