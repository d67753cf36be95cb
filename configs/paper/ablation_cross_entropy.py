# Section 5.1 and table 1a: cross entropy with and without the prior, then balanced by alpha.
_base_ = './retinanet_r50_fpn_paper.py'

sweep = {
    'CE, no prior': {
        'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=None),
        'model.bbox_head.prior_prob': None,
    },
    'CE': {'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=None)},
    **{
        f'CE, alpha {alpha}': {'model.bbox_head.loss_cls': dict(gamma=0.0, alpha=alpha)}
        for alpha in (0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999)
    },
}
