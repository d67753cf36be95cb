# Table 1c: scales an octave, and aspect ratios.
_base_ = './retinanet_r50_fpn_paper.py'

sweep = {
    f'{scales} scales x {aspects} aspects': {
        'model.bbox_head.anchor_generator': dict(
            scales_per_octave=scales, ratios=[1.0] if aspects == 1 else [0.5, 1.0, 2.0]
        )
    }
    for scales, aspects in [(1, 1), (2, 1), (3, 1), (1, 3), (2, 3), (3, 3), (4, 3)]
}
