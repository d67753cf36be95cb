# Table 1b: each gamma with its best alpha.
_base_ = './retinanet_r50_fpn_paper.py'

best_alpha = [(0, 0.75), (0.1, 0.75), (0.2, 0.75), (0.5, 0.5), (1, 0.25), (2, 0.25), (5, 0.25)]
sweep = {
    f'gamma {gamma}, alpha {alpha}': {'model.bbox_head.loss_cls': dict(gamma=gamma, alpha=alpha)}
    for gamma, alpha in best_alpha
}
